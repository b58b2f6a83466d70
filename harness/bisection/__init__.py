"""`torchderby bisect`: the version of a compiler at which a case became wrong, failed or slower."""
