"""A user's training script, which knows nothing of the check."""

import sys
from pathlib import Path

from tests.check.trainer import setups

if __name__ == "__main__":
    print("The script's own output.")
    trainer = setups.trainer(average_tokens_across_devices="--means" not in sys.argv)
    if "--json" in sys.argv:
        trainer.model_accepts_loss_kwargs = False
    try:
        trainer.train()
    finally:
        Path(sys.argv[1]).write_text("Saved.")
