"""What an update of an endpoint keeps of its options, and what it changes."""

from collections.abc import Mapping
from typing import Any

from bertsmith.aws.options import DeployOptions, flag, null_names
from bertsmith.errors import names
from bertsmith.process import log

MERGED = ("env", "tags")
FROM_ELSEWHERE = ("image", "role", "subnets", "security_groups", "kms_key")  # a stack or a job may change them


def with_merged_pairs(options: DeployOptions, earlier: Mapping[str, Any], flags: Mapping[str, object]) -> DeployOptions:
    """The endpoint's variables and tags stay, unless the flag gives them another value, or null."""
    merged = {}
    for key in MERGED:
        removed = null_names(flags.get(key, "{}"))
        if absent := [name for name in removed if name not in earlier[key]]:
            log(f"{flag(key)} removes {names(absent)}, which the endpoint does not have.")
        kept = {name: value for name, value in earlier[key].items() if name not in removed}
        merged[key] = kept | (getattr(options, key) or {})
    return options.model_copy(update=merged)


def log_changes(options: DeployOptions, earlier: Mapping[str, Any]) -> None:
    """Of variables and tags only the names, since a value may be a secret."""
    for key in FROM_ELSEWHERE:
        before, after = _shown(earlier[key]), _shown(getattr(options, key))
        if before != after:
            log(f"{flag(key)} changes from {before} to {after}.")
        elif key == "image":
            log("The endpoint keeps its image. --stack gives it the one that was pushed last.")
    for key in MERGED:
        old, new = earlier[key], getattr(options, key) or {}
        groups = {
            "keeps": [name for name in new if old.get(name) == new[name]],
            "sets": [name for name in new if old.get(name) != new[name]],
            "removes": [name for name in old if name not in new],
        }
        if said := [f"{verb} {names(group)}" for verb, group in groups.items() if group]:
            log(f"Of {flag(key)}, the update {'; '.join(said)}.")


def _shown(value: str | tuple[str, ...] | None) -> str:
    return (",".join(value) if isinstance(value, tuple) else value) or "none"
