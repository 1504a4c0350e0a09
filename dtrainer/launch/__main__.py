import sys

from dtrainer.launch import main

if __name__ == "__main__":
    sys.exit(main())
