"""Everything that touches BasicSR. Importing this makes BasicSR importable first."""

from lmlt_arch.plugin.compatibility import import_basicsr

import_basicsr()
