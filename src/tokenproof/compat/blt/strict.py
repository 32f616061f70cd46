"""BLT's arguments and states are pydantic models, and its users call their methods."""

from tokenproof.base.extras import require

require("pydantic", "entropy", "tokenproof.compat.blt")

from pydantic import BaseModel, ConfigDict  # noqa: E402


class Strict(BaseModel):
    """A misspelt field is an error."""

    model_config = ConfigDict(extra="forbid")
