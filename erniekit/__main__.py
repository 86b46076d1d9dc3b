import sys

from erniekit.cli.main import main

sys.exit(main())
