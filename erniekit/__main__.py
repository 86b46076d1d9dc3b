"""Run the command line as `python -m erniekit`."""

from erniekit.cli.main import main
from erniekit.utils.process import exit_process

exit_process(main())
