import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from tests.datasets.readers.common import BOX

pytestmark = pytest.mark.usefixtures("two_images")


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,60,cat,10,20,50,60\n",
        '"image","xmin","ymin","xmax","ymax","label"\r\n"a.png",50,60,10,20,"cat"\r\n\r\n',
        "sep=;\nMy boxes;;\n\nFile Name;Class;X_Min;Y_Min;X_Max;Y_Max\na.png;cat;10,0;20,00;50;60\n;;;;;\n",
        "image_id\tclass\tx1\ty1\tx2\ty2\twidth\theight\na\tcat\t10\t20\t50\t60\t40\t40\nb\tnone\t\t\t\t\t\t\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width\ncat,10,20,40,40,a.png,100\n",
        ',image_id,bbox,label\n0,a,"[10.0, 20.0, 40.0, 40.0]",cat\n1,b,[],\n',
        "path | name | x | y | width | height\na.png | cat | 10 | 20 | 40 | 40\n",
        f"ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.5,{1 / 3},1\n",
        "file,label,x_center,y_center,w,h\na.png,cat,30,40,40,40\n",
        "a.png,10,20,50,60,cat\nb.png,,,,,\n",
    ],
    ids=range(10),
)
def test_csv(write, whole, text):
    write("boxes.csv", text, "utf-8-sig")
    assert whole(".")[0] == [[("cat", BOX)], []]


def test_a_csv_without_classes_has_one(write, whole):
    write("boxes.csv", 'image_id,bbox,source\na,"[10,20,40,40]",farm')
    found, notes = whole("boxes.csv")
    assert found == [[("object", BOX)], []] and "one class 'object'" in notes


@pytest.mark.parametrize("other", ["test", "val"])
def test_the_images_of_another_table_are_not_background(write, load, other):
    for split, image in (("train", "a"), (other, "b")):
        write(f"{split}_labels.csv", f"filename,class,xmin,ymin,xmax,ymax\n{image}.png,cat,10,20,50,60")
    splits = load(".")
    assert len(splits.train) == 1 and f"{other}_labels.csv" in "".join(splits.problems)


def test_a_csv_column_of_splits(write, load, tmp_path):
    write("boxes.csv", "file,split,x1,y1,x2,y2\na.png,train,10,20,50,60\nb.png,valid,10,20,50,60")
    splits = load(".")
    assert [side.image_id(index) for side in (splits.train, splits.val) for index in range(len(side))] == ["a", "b"]
    assert len(load_val(DataConfig(val=str(tmp_path)), None)[0]) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "file,x1,y1,x2,y2\n\na.png,1,2,3,", "a.csv, line 3 has no 'y2'"),
        ("a.csv", "file,x1,y1,x2,y2\na.png,1,5,2,3,4", "line 2 is malformed: it has 6 cells under 5"),
        ("a.csv", "picture,xmin\na.png,1", "without a known header"),
        ("train/_annotations.csv", "", "without a known header"),
    ],
    ids=range(4),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)
