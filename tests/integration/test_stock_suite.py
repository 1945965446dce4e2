"""SGLang's own offload tests, from the installed package, against our manager."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from support import SUPPORT
from support.releases import RELEASE

# The detail of stock's manager that a test pins, a pattern for the line that does, and the tests.
PINNED = {
    "which whole layers are on the device": (
        r"_gpu_layers|_retained_layers",
        """
        resident_layers_stay_pinned_until_stage_teardown
        prepare_for_next_req_repins_residents
        release_after_use_defaults_to_the_old_release_all
        release_after_use_can_keep_the_resident_set
        release_after_use_keeps_nothing_when_no_residents_are_configured
        strided_release_keeps_the_spread_resident_set
        strided_forward_leaves_exactly_the_resident_set
        the_courier_kill_switch_forces_the_synchronous_path
        skip_only_fn_releases_speculative_prefetch_on_next_step
        last_layer_wraps_to_next_step_head
        permanent_residents_are_placed_at_load_without_a_host_store
        permanent_residents_survive_every_release_path
        permanent_residents_survive_disable_and_enable_offload
        """,
    ),
    "that a block called twice running is released in between, where ours stays loaded": (
        r"is on_gpu",
        """
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-leading-1-1-0-8]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-leading-1-1-0-12]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-leading-2-1-0-8]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-leading-2-1-0-12]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-strided-1-1-0-8]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-strided-1-1-0-12]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-strided-2-1-0-8]
        dbcache_layer_patterns_never_see_empty_weights[chunkflow-strided-2-1-0-12]
        mixed_scm_and_dbcache_step_schedule[chunkflow-step_kinds0]
        """,
    ),
    "stock's tuning, which is refused, and the prefetches and log lines that follow from it": (
        r"residency_policy|resident_layers|holds_residents|logs|wait_stream|prefetched|planned",
        """
        blocking_prepare_waits_for_residents_only
        configure_resolves_residency_policy
        configure_logs_component_start_and_completion
        holds_residents_reflects_configuration
        configure_resolves_resident_layers_absolute
        configure_resolves_resident_layers_ratio
        prepare_does_not_touch_permanent_residents
        permanent_residents_stay_out_of_the_host_pin_plan
        configure_logs_a_permanent_lifetime
        """,
    ),
    "the layout of its host stores": (
        r'_cpu_weights|"preserve_strides"|"mapped"',
        """
        layerwise_offload_preserves_non_contiguous_stride
        layerwise_offload_aligns_contiguous_tensor_offsets
        weights_stay_on_the_mapping_when_copies_do_not_fit
        a_mapped_weight_is_not_written_back
        the_mapped_store_survives_the_placeholder
        no_layer_is_pinned_when_the_budget_is_spent
        an_unpinnable_layer_is_still_copied_when_the_copies_fit
        a_non_contiguous_mapped_weight_keeps_its_layout
        refitting_a_mapped_weight_updates_the_store
        mapped_layers_read_directly_when_the_host_cannot_cache_them
        a_fully_resident_small_component_may_still_read_directly
        """,
    ),
    "the thread that copies mapped weights": (
        r"courier",
        """
        mapped_layers_ship_through_the_courier
        release_all_drains_the_courier
        a_broken_courier_falls_back_to_the_synchronous_copy
        cached_mapped_layers_are_copied_rather_than_re_read
        blocking_loads_of_cold_mapped_layers_go_through_the_courier
        """,
    ),
    "placeholders of one element": (
        r"== \(1,\)",
        """
        configure_offloads_all_layer_groups_before_moving_non_layers
        enable_offload_rearms_after_disable
        """,
    ),
    "weights read back under their names from before LoRA, unlike a resident model's": (
        r'"blocks.0.weight" in after',
        "iter_materialized_weights_skips_wrapped_placeholders",
    ),
}
if RELEASE == "1.0.1":
    # The second goes on to want weights cast as they load, which is refused.
    PINNED["that asking ahead for a layer loads it, where ours waits for its call"] = (
        r"reloaded_weight|target_dtype",
        """
        layerwise_reload_keeps_size_one_dim_strides
        layerwise_mixed_dtype_uses_run_each_use_in_its_dtype
        """,
    )


def run_suite(folder):
    """Each test's outcome, and the line of it that failed."""
    sglang = Path(find_spec("sglang").submodule_search_locations[0])
    suite, report = sglang / "multimodal_gen/test/unit/test_layerwise_offload.py", folder / "xml"
    path = [str(SUPPORT / "plugins"), os.environ.get("PYTHONPATH")]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    # The tests that ask for CUDA are about stock's own pinning and streams.
    variables |= {"PYTHONPATH": os.pathsep.join(filter(None, path)), "CUDA_VISIBLE_DEVICES": ""}
    options = ["-p", "both_managers", "-p", "no:cacheprovider", "--tb=short"]
    options += [f"--junitxml={report}", f"--basetemp={folder / 'tmp'}"]
    command = [sys.executable, "-m", "pytest", str(suite), *options]
    subprocess.run(command, cwd=folder, env=variables, check=False)
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        lines = re.findall(rf"{suite.name}:\d+: in \w+\n(.*)", "".join(case.itertext()))
        outcomes[case.get("name")] = (case[0].tag if len(case) else "passed", "".join(lines[-1:]))
    return outcomes


def test_what_stock_passes_ours_passes_or_is_listed(tmp_path):
    outcomes = run_suite(tmp_path)
    ours = {
        name.removeprefix("test_").removesuffix("[chunkflow]"): outcome
        for name, outcome in outcomes.items()
        if "[chunkflow" in name and outcomes[name.replace("[chunkflow", "[stock")][0] == "passed"
    }
    failed = {name: line for name, (outcome, line) in ours.items() if outcome != "passed"}
    listed = {name: pattern for pattern, names in PINNED.values() for name in names.split()}
    assert failed.keys() == listed.keys()
    assert {name: line for name, line in failed.items() if not re.search(listed[name], line)} == {}
    assert len(ours) - len(failed) >= {"0.5.23": 111, "1.0.1": 116}[RELEASE]
