"""Step times predicted from a model's config and a card's rates. `docs/plan.md` has the method."""
