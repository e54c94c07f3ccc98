import sys

from stereosr_models.cli import main

if __name__ == "__main__":
    sys.exit(main())
