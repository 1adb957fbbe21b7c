"""Which section of a lesson to teach again when many students get an exercise wrong."""

from __future__ import annotations

# For each exercise: a heading of its module's lesson under "", and others for some diagnoses.
SECTIONS: dict[str, dict[str, str]] = {
    "stored_outputs": {
        "": "The popular cures, measured",
        "stale-graph": "A step is a write",
        "update-count": "Two repairs, two algorithms",
    },
    "episode_update": {
        "": "Two repairs, two algorithms",
        "stale-graph": "A step is a write",
        "bypassed-optimizer": "The popular cures, measured",
    },
    "gan_turns": {"": "Two optimizers", "bypassed-optimizer": "The popular cures, measured"},
    "truncated_bptt": {
        "": "The popular cures, measured",
        "carried-state": "A state is two things",
        "cut-too-short": "What the cut does to the gradient",
    },
    "episode_reset": {"": "Resetting one slot"},
    "learned_initial_state": {"": "A start that is learned"},
}


def section_to_teach(exercise: str, diagnosis: str) -> str:
    """Empty for an exercise that has no entry."""
    sections = SECTIONS.get(exercise, {})
    return sections.get(diagnosis) or sections.get("", "")
