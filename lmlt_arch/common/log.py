"""The logger for code that runs both inside BasicSR's pipelines and without them."""

import logging

# In a run, this is BasicSR's log. Elsewhere Python prints its warnings to standard error.
LOG = logging.getLogger("basicsr")
