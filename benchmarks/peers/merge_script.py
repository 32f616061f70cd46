"""datatrove's merger, which shuffles documents. Usage: INPUT_FOLDER OUT"""

import sys

from datatrove.pipeline.tokens import DocumentTokenizerMerger

DocumentTokenizerMerger(*sys.argv[1:], "merged", seed=0, progress=False).run()
