"""Find the label files and the class names of a dataset with YOLO labels."""

from yolo_core.datasets.file_index import FileIndex
from yolo_core.datasets.paths import SPLIT_ALIASES, get_basename, get_parent, get_stem
from yolo_core.datasets.records import normalize_class_name
from yolo_core.errors import UserError

_CLASS_NAMES_FILE_NAMES = ("classes.txt", "_classes.txt", "labels.txt", "names.txt")


def find_label_files(file_index: FileIndex) -> list[str]:
    """Return the text files, except metadata, of each directory in which one shares its stem with an image.

    The image root is searched only if the dataset root has no label files.
    """
    for root in reversed(file_index.roots):
        text_paths = [path for path in file_index.list_files(".txt", directory=root) if "/ImageSets/" not in path]
        if matched_paths := {path for path in text_paths if get_stem(path) in file_index.images_by_stem}:
            label_directories = set(map(get_parent, matched_paths))
            return [
                path
                for path in text_paths
                if path in matched_paths or (get_parent(path) in label_directories and not _is_metadata_file(path))
            ]
    return []


def _is_metadata_file(path: str) -> bool:
    name = get_basename(path).lower()
    return name in _CLASS_NAMES_FILE_NAMES or name.startswith(("readme", "license")) or get_stem(name) in SPLIT_ALIASES


def find_class_names_files(file_index: FileIndex) -> list[str]:
    if darknet_paths := file_index.list_files(".names", ".labels"):
        return darknet_paths
    return [path for path in file_index.list_files(".txt") if get_basename(path).lower() in _CLASS_NAMES_FILE_NAMES]


def read_shared_class_names(file_index: FileIndex) -> dict[int, str]:
    """Return the names that all class-names files of the dataset agree on."""
    path_by_classes = {
        tuple(read_class_names(file_index, path).values()): path for path in find_class_names_files(file_index)
    }
    if not path_by_classes:
        raise UserError(
            f"{file_index.root} contains YOLO labels but no class names\n"
            "Add a classes.txt with one name per line, or a data.yaml with `names`, or pass the directory that has one."
        )
    if len(path_by_classes) > 1:
        conflicting_paths = " and ".join(path_by_classes.values())
        raise UserError(f"{conflicting_paths} list different classes; pass each directory as a separate dataset")
    (classes,) = path_by_classes
    return dict(enumerate(classes))


def read_class_names(file_index: FileIndex, path: str) -> dict[int, str]:
    """Read one name per line. The class id is the 0-based line index."""
    class_names = {}
    for class_id, (line, name) in enumerate(file_index.read_lines(path)):
        if line != class_id + 1:
            raise UserError(f"{path}:{class_id + 1}: a blank line makes the id of {name!r} ambiguous; remove it")
        class_names[class_id] = normalize_class_name(name)
        if not class_names[class_id]:
            raise UserError(f"{path}:{line}: class {class_id} has an empty name; name it")
    if not class_names:
        raise UserError(f"{path} is empty; add one class name per line")
    return class_names
