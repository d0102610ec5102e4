"""Reading and writing the `.cfg`, `.weights` and `.names` files of darknet."""
