import sys

from cgdev.cli import main

sys.exit(main())
