"""`torchderby bisect` finds the version of a compiler at which a case became wrong, began to fail or slowed down."""
