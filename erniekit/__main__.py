from erniekit.cli.main import main
from erniekit.processes import leave

leave(main())
