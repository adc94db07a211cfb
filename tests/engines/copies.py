"""A copy of another project's package in which one file is edited."""


def edited_copy(source, folder, path, old, new):
    """Edit the file at `path` within `source`, and link the rest of its package into `folder`."""
    text = (source / path).read_text()
    assert old in text
    for parent in reversed(path.parents[:-1]):
        (folder / parent).mkdir()
        for entry in (source / parent).iterdir():
            if entry.name != "__pycache__" and not path.is_relative_to(parent / entry.name):
                (folder / parent / entry.name).symlink_to(entry.absolute())
    (folder / path).write_text(text.replace(old, new))
    return str(folder)
