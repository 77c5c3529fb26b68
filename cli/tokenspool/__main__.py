import sys

from tokenspool.main import main

if __name__ == "__main__":
    sys.exit(main())
