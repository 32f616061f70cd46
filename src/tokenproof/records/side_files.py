"""What a file's name says about its content: data, source code, or a side file that is neither."""

import os
import re

from tokenproof.records.compression import without_compression

_SIDE_FOLDER = re.compile(r"\..*|__macosx|__pycache__|_temporary", re.IGNORECASE | re.DOTALL)
_METADATA = re.compile(
    r"""
    \..* | ~\$.* | thumbs\.db | desktop\.ini | citation\.cff
    | (dataset_infos?|dataset_dict|state|dataset-metadata|croissant)\.json
    | _success | _(started|committed)_.* | _(common_)?metadata
    | (md5|sha\d+)sums(\.txt)? | .*\.(md5|sha256|crc)
    | cache-[0-9a-f]{16}.*\.arrow
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# The first group after the name is a language, as in README.zh-CN.md.
_README = re.compile(
    r"(readme|licen[cs]e|dataset_card)([-_.][a-z]{2}([-_][a-z]{2})?)?(\.(md|txt|rst|html))?",
    re.IGNORECASE,
)
_LOG = re.compile(r".*\.log(\.\d+)?", re.IGNORECASE | re.DOTALL)
_LEFTOVER = re.compile(
    r"""
    nohup\.out | slurm-.*\.(out|err) | wget-log(\.\d+)?
    | .*\.(part|partial|filepart|download|crdownload|incomplete|aria2|gstmp|tmp|temp|lock)
    | .*\.(bak|backup|old|orig|swp) | .*~ | \#.*\#
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_CODE_SUFFIX = re.compile(
    r"""\.(
    py|pyi|pyx|c|h|cc|hh|cpp|hpp|cxx|cu|cuh|cs|fs|go|rs|zig|java|kt|scala|swift|m|mm|dart
    |js|jsx|mjs|cjs|ts|tsx|vue|svelte|css|scss|php|rb|pl|pm|lua|r|jl|hs|ml|ex|exs|erl|el|clj
    |sh|bash|bat|ps1|sql|proto|cmake|mk|gradle|toml|yaml|yml|ini|cfg|ipynb
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def is_side_folder(name: str) -> bool:
    return bool(_SIDE_FOLDER.fullmatch(name))


def is_side_file(name: str) -> bool:
    """Metadata, a log, a backup or an unfinished download."""
    if _README.fullmatch(name):
        return not is_code(name)  # The ending of license.py is not a language.
    return bool(_METADATA.fullmatch(name) or _LEFTOVER.fullmatch(name)) or is_log(name)


def is_log(name: str) -> bool:
    return bool(_LOG.fullmatch(without_compression(name)))


def is_code(name: str) -> bool:
    return bool(_CODE_SUFFIX.fullmatch(os.path.splitext(name)[1]))
