"""Studies in Optuna's storage, and their files on disk."""

from autotune.store.catalogue import Store, find_study, list_studies
from autotune.store.home import home
from autotune.store.stored import StoredStudy

__all__ = ["Store", "StoredStudy", "find_study", "home", "list_studies"]
