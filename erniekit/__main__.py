import sys

from erniekit.cli.main import main
from erniekit.processes import leave_status

exit_code = main()
leave_status(exit_code)
sys.exit(exit_code)
