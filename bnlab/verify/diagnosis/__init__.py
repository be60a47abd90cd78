"""Why a BatchNorm fails: the search for a cause, and the new cases that try to refute it."""
