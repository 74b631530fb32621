# COCO 2017 in its standard layout: annotations/, train2017/ and val2017/ under root.
root: ???
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json
