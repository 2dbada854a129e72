import corellm_granite

from corellm.testing import check_plugin


def test_granite_matches_transformers():
    check_plugin(corellm_granite)  # raises an AssertionError that names the layer at fault
