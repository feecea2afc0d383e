"""`--dataset folder`: `scan` lists the images by class folders or tables; `content` reads them."""
