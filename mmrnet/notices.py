"""What a model says of itself in every output. Reports know these again in a table."""

__all__ = ["NO_SIGNAL_WARNING", "PHANTOM_WARNING"]

PHANTOM_WARNING = "This model was trained on phantoms. Its output says nothing about a patient."
NO_SIGNAL_WARNING = (
    "This model did no better than chance on its held-out patients, so it makes no call."
)
