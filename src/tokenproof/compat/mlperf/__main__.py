from tokenproof.cli.main import console
from tokenproof.compat.mlperf.flags import main

console(main)
