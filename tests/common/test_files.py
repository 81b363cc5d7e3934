from kgcover.common.files import read_yaml


def test_cached_yaml_is_independent_of_callers_and_follows_the_file(write_file):
    path = write_file("stages: [train]", "dvc.yaml")
    read_yaml(path)["stages"].clear()
    assert read_yaml(path) == {"stages": ["train"]}
    path.write_text("stages: [score]")
    assert read_yaml(path) == {"stages": ["score"]}
