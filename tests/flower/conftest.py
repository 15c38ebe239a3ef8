from three_sites import three_sites  # noqa: F401
