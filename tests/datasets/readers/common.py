import json

BOX = [10, 20, 50, 60]
ONE_CAT = [[("cat", BOX)], []]
TURNED = {90: [45, 0, 55, 60], 30: [21.519, 10.67, 78.481, 49.33], 0: [20, 25, 80, 35]}  # 60 x 10 about (50, 30)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
