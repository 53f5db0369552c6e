"""CIFAR-100 splits: CIFAR-FS (Bertinetto et al., 2019), FC100 (Oreshkin et al., 2018)."""

# In the data set's label order.
_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
    crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain
    plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
    skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
    television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""
_CIFAR_FS_VAL = """
    beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle
    otter sea shark television tractor
"""
_CIFAR_FS_TEST = """
    baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
    sweet_pepper table telephone wardrobe whale woman worm
"""
_FC100_VAL = """
    bear camel cattle chimpanzee crab elephant hamster kangaroo leopard lion lobster mouse
    rabbit shrew snail spider squirrel tiger wolf worm
"""
_FC100_TEST = """
    baby beaver bee beetle boy butterfly caterpillar cockroach dolphin fox girl man otter
    porcupine possum raccoon seal skunk whale woman
"""

CLASSES = _CLASSES.split()


def _split(val: str, test: str) -> dict[str, list[str]]:
    held_out = {"val": val.split(), "test": test.split()}
    train = [name for name in CLASSES if name not in held_out["val"] + held_out["test"]]
    return {"train": train, **held_out}


SPLITS = {
    "cifar-fs": _split(_CIFAR_FS_VAL, _CIFAR_FS_TEST),
    "fc100": _split(_FC100_VAL, _FC100_TEST),
}
