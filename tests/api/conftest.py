from tests.integrations.conftest import folder_root  # noqa: F401 (a fixture)
