# A package, so that its conftest and that of tests/e2e have different names.
