import sys

from nlm.cli.main import main

sys.exit(main())
