import sys

from opkiln.cli import main

sys.exit(main())
