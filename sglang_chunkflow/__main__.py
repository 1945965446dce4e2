import sys

from sglang_chunkflow.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
