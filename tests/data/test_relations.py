"""Reading friends and coordinates, and finding the neighbours of locations."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxrec
from jaxrec import InputError
from jaxrec.data import relations
from jaxrec.data.relations import Coordinates
from jaxrec.data.vocabulary import Vocabulary

EVENTS = "user,item\n1,11\n2,12\n3,13\n4,11\n"
FRIENDS = "user,friend\n1,2\n1,3\n3,1\n4,4\n4,99\n98,2\n"
COORDINATES = "item,lat,lon\n11,48.5,2.25\n12,-33.75,-151.5\n13,,\n14,0,0\n"


@pytest.mark.parametrize(
    "text",
    [
        FRIENDS,
        FRIENDS.replace(",", "\t").replace("user\tfriend", "userID\tfriendID"),
        "\ufeffSocial graph export\n\n" + FRIENDS.replace(",", " ; ").replace("\n", "\r\n"),
        FRIENDS.replace("user,friend", "Source,Target"),
        "Export, January\nfriend_id,user_id\n2,1\n3,1\n1,3\n",
        FRIENDS.replace("user,friend", "user1,user2"),
        FRIENDS.partition("\n")[2],
        "1 2 1\n1 3 1\n3 1 0.5\n",
        "1 2 3\n3 1\n4\n",
        "since,friend_id,user_id\n2020,2,1\n2021,3,1\n2021,1,3\n",
        "user,friends\n1,2|3\n2,\n3,1\n",
        'user,friends\n1,"2, 3"\n3,[1]\n',
        "user,friend\n1,2.0\n1,3.0\n2,\n3,1.0\n",
        ",a,b\n0,1,2\n1,1,3\n2,3,1\n",
        "id,followee_id,follower_id\n2,2,1\n3,3,1\n4,1,3\n",
        "Source,Target,Type,Id,Weight\n1,2,Directed,0,1\n1,3,Directed,2,1\n3,1,Directed,4,1\n",
        "user friend weight\n1 2 4\n1 3 4\n3 1\n",
        json.dumps({1: [2, 3], 3: [1], 4: []}),
    ],
)
def test_friend_table_formats(write_file, text):
    data = jaxrec.read(write_file(EVENTS), friends=write_file(text, "friends"))
    assert np.argwhere(data.friends.build_adjacency(data.users, mutual=False).toarray()).tolist() == [
        [0, 1],
        [0, 2],
        [2, 0],
    ]
    assert data.friends.build_adjacency(data.users).toarray().tolist() == [
        [0, 1, 1, 0],
        [1, 0, 0, 0],
        [1, 0, 0, 0],
        [0] * 4,
    ]
    assert data.describe()["friendships"] == 2


@pytest.mark.parametrize(
    "text",
    [
        COORDINATES,
        COORDINATES.replace(",", ";").replace(".", ","),
        COORDINATES.replace("item,lat,lon", "Place,Latitude (deg),LONGITUDE").replace("-", "\N{MINUS SIGN}"),
        COORDINATES.partition("\n")[2].replace(",,", ",NA,NA"),
        "11 48.5 2.25\n12 -33.75 -151.5\n11 48.5 2.25",
        "item lon lat\n11 2.25 48.5\n12 -151.5 -33.75\n13\n",
        "lng,lat,name,item\n2.25,48.5,Paris,11\n-151.5,-33.75,Sea,12\n",
        json.dumps({11: [48.5, 2.25], 12: [-33.75, -151.5], 13: None}),
        json.dumps({11: {"lat": 48.5, "lon": 2.25}, 12: {"lon": -151.5, "lat": -33.75}}),
    ],
)
def test_coordinate_table_formats(write_file, text):
    data = jaxrec.read(write_file(EVENTS), coordinates=write_file(text, "coordinates"))
    indices = data.coordinates.ids.find(data.items.ids)
    assert (data.coordinates.rows[indices[:2]].tolist(), indices[2]) == ([[48.5, 2.25], [-33.75, -151.5]], -1)
    assert data.describe()["items_with_coordinates"] == 2


def test_markdown_alignment_row_is_skipped(write_file):
    path = write_file("| item | lat | lon |\n|:-----|----:|----:|\n| 11 | 48.5 | 2.25 |\n", "coordinates")
    coordinates = jaxrec.read(write_file(EVENTS), coordinates=path).coordinates
    assert (coordinates.ids.ids.tolist(), coordinates.rows.tolist()) == (["11"], [[48.5, 2.25]])


def test_data_frames_match_text_files(write_file):
    paths = {
        "source": write_file(EVENTS),
        "friends": write_file(FRIENDS, "friends"),
        "coordinates": write_file(COORDINATES, "coordinates"),
    }
    data = jaxrec.read(**paths)
    assert (
        jaxrec.read(**{name: pd.read_csv(path) for name, path in paths.items()}).fingerprint
        == data.fingerprint
    )
    assert jaxrec.read(**paths | {"friends": {1: [3]}}).fingerprint != data.fingerprint
    assert jaxrec.split(data).train.friends is data.friends


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        (
            "coordinates",
            COORDINATES.replace("-33.75", "-133.75"),
            "Line 3: the latitude '-133.75'.*Latitude comes first",
        ),
        (
            "coordinates",
            COORDINATES.replace("2.25", "182"),
            "Line 2: the longitude '182' is not a number from -180",
        ),
        ("coordinates", COORDINATES.replace("2.25", "east"), "Line 2: the longitude 'east'"),
        ("coordinates", COORDINATES.replace("2.25", ""), "Line 2: the longitude ''"),
        ("coordinates", COORDINATES.replace("48.5", "inf"), "Line 2: the latitude 'inf'"),
        ("coordinates", COORDINATES + "11,1,2\n", "Line 6: an earlier row"),
        ("coordinates", "11 1 2\n12 3\n13 4 5\n", "Line 2 must have one latitude and one longitude"),
        (
            "coordinates",
            COORDINATES.replace("lat,lon", "x,y"),
            "Expected the columns item, latitude and longitude",
        ),
        ("coordinates", "11,48,5,2,25\n12,33,7,15,5\n", "Expected the columns"),
        ("coordinates", "item,lat,lon\n7,1,2\n", "No id in column 'item' is a known item"),
        ("coordinates", "item,lat,lon\n", "no rows"),
        ("friends", "user,friend\n", "no rows"),
        ("friends", "\n", "no rows"),
        ("friends", "user,friend\n7,8\n", "No id in column 'user' is a known user"),
        ("friends", "user,friend\n1,2\n,3\n", "Line 3, column 'user': the id is empty"),
        ("friends", "1 2 1\n1 3 -1\n", "Line 2, column '3': -1 may mean distrust"),
        ("friends", "user\n1\n2\n", "two columns"),
        ("friends", "id,a,b\n1,2,3\n", "two columns"),
        ("friends", "1 2 3\n2 3 4\n3 4 1\n", "weights or more friends"),
        ("friends", "1 2 1\n1 3 1\n2 3\n", "several lines, of different lengths"),
        ("friends", "user,friend,trust\n1,2,1\n1,3,0\n", "Line 3, column 'trust': 0 may mean distrust"),
        ("coordinates", "item,lat,lon\n11,,\n99,1,2\n", "No id in column 'item' is a known item"),
    ],
)
def test_invalid_table_raises_with_its_row(write_file, option, text, message):
    with pytest.raises(InputError, match=f"table: .*{message}"):
        jaxrec.read(write_file(EVENTS), **{option: write_file(text, "table")})


def test_numpy_array_raises(write_file):
    with pytest.raises(InputError, match="Cannot read a ndarray"):
        jaxrec.read(write_file(EVENTS), friends=np.array([[1, 2], [3, 4]]))


def compute_haversine_distances(degrees):
    latitude, longitude = np.radians(degrees).T
    latitude_term, longitude_term = (np.sin((x[:, None] - x) / 2) ** 2 for x in (latitude, longitude))
    haversine = latitude_term + np.outer(np.cos(latitude), np.cos(latitude)) * longitude_term
    return 2 * 6_371_009 * np.arcsin(np.sqrt(haversine))


@pytest.mark.parametrize(
    "centre", [(1.3, 103.8), (-65, 180), (89.98, 0)], ids=["equator", "date line", "pole"]
)
def test_neighbours_match_haversine_distances(centre):
    degrees = centre + np.random.default_rng(0).uniform(-0.02, 0.02, (60, 2))
    degrees[:, 1] = (degrees[:, 1] + 180) % 360 - 180
    expected = np.pad((compute_haversine_distances(degrees) <= 700) & ~np.eye(60, dtype=bool), (0, 1))
    neighbours = Coordinates(Vocabulary.from_ids(range(60)), degrees).find_neighbours(
        Vocabulary.from_ids(range(61)), 700
    )
    assert 0 < expected.sum() < 3000
    np.testing.assert_array_equal(neighbours.toarray(), expected)


def test_neighbour_limit_is_checked_before_allocation():
    ids = Vocabulary.from_ids(range(int(1.1 * relations.MAX_NEIGHBOURS**0.5)))
    with pytest.raises(InputError, match="Lower `radius`"):
        Coordinates(ids, np.zeros((len(ids), 2))).find_neighbours(ids, 10)
