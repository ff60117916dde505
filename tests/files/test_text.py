import numpy as np
import pytest

from samebits.errors import BadFile
from samebits.files.text import read_text
from tests.helpers import assert_same_bits

SAVED_AS = {
    "csv": "1.5,-2,3\n4,0.25,-6\n",
    "excel": "\ufeff1.5,-2,3\r\n4,0.25,-6\r\n,,\r\n",
    "old mac": "1.5,-2,3\r4,0.25,-6",
    "european excel": "1,5;-2;3\r\n4;0,25;-6\r\n",
    "declared delimiter": "sep=;\n1.5;-2;3\n4;0.25;-6\n",
    "quoted": '"1.5","-2","3"\n"4","0.25","-6"\n',
    "quoted decimal commas": '"1,5",-2,3\n4,"0,25",-6\n',
    "tabs with decimal commas": "1,5\t-2\t3\n4\t0,25\t-6\n",
    "matlab -ascii": "   1.5000e+00  -2.0000e+00   3.0000e+00\n   4.0000e+00   2.5000e-01  -6.0000e+00\n",
    "matlab -ascii -tabs": "   1.5e+00\t  -2.0e+00\t   3.0e+00\t\n   4.0e+00\t   2.5e-01\t  -6.0e+00\t\n",
    "matlab literal": "% weights\nA = [1.5 -2 3; 4, .25, -6];\n",
    "matlab display": "A =\n\n    1.5000   -2.0000    3.0000\n    4.0000    0.2500   -6.0000\n",
    "octave": "# name: A\n# type: matrix\n# rows: 2\n 1.5 -2 3\n 4 0.25 -6\n\n\n",
    "json": "[\n  [1.5, -2, 3],\n  [4, 0.25, -6]\n]\n",
    "fortran": " 0.15D+01 -0.2D+01 0.3D+01\n 0.4D+01 0.25D+00 -0.6D+01\n",
    "title and header": "My weights, layer one\n\nx,y,z\n1.5,-2,3\n4,0.25,-6\n",
    "pandas": ",0,1,2\n0,1.5,-2,3\n1,4,0.25,-6\n",
    "pandas with a named index": "name,0,1,2\nx,1.5,-2,3\ny,4,0.25,-6\n",
    "numpy's print, wrapped": "[[ 1.5  -2.\n   3. ]\n [ 4.    0.25\n  -6. ]]\n",
    "trailing comments": "1.5 -2 3 # first\n4 0.25 -6 % second\n",
    "r csv": '"","V1","V2","V3"\n"1",1.5,-2,3\n"2",4,0.25,-6\n',
    "r table": '"V1" "V2" "V3"\n"1" 1.5 -2 3\n"2" 4 0.25 -6\n',
    "row labels": "name,x,y,z\nfirst,1.5,-2,3\nsecond,4,0.25,-6\n",
    "not in the corner": ",,,,\n,1.5,-2,3,\n,4,0.25,-6,\n",
    "typed": " +1.5 , \u22122,\u00a03\n\n4,\t.25, -6.\n\x1a",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_the_same_matrix_however_it_was_saved(form, encoding):
    assert_same_bits(read_text(SAVED_AS[form].encode(encoding), print), np.array([[1.5, -2, 3], [4, 0.25, -6]]))


def test_special_values_vectors_and_code_pages():
    assert repr(read_text(b"NaN,Inf,-inf,-0\n", print).tolist()) == "[[nan, inf, -inf, -0.0]]"
    assert read_text("Gr\u00f6\u00dfe\n1\n2\n".encode("cp1252"), print).tolist() == [[1], [2]]


def test_a_first_column_that_counts_is_data():
    assert read_text(b"A =\n\n 1 5 7\n 2 6 8\n", print).tolist() == [[1, 5, 7], [2, 6, 8]]
    assert read_text(b"Weights\n0,5\n1,6\n", print).tolist() == [[0, 5], [1, 6]]


OCTAVE = "# name: A\n# type: matrix\n# rows: 1\n# columns: 2\n 1 2\n\n# name: B\n# type: scalar\n3\n"


def test_octaves_variables():
    assert [read_text(OCTAVE.encode(), print, name).tolist() for name in "AB"] == [[[1, 2]], [[3]]]


def test_what_is_left_out_is_told():
    notes = []
    read_text(SAVED_AS["pandas"].encode(), notes.append)
    assert ["line 2" in notes[0], "row labels" in notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (OCTAVE, "holds A and B; name one"),
        ("# name: A\n# type: diagonal matrix\n# rows: 2\n# columns: 2\n1\n1\n", "diagonal matrix"),
        ("# name: A\n# type: matrix\n# rows: 2\n# columns: 2\n1 1\n", "header says 2 x 2"),
        ("1,2\n#SPILL!,4\n5,6\n", "line 2, value 1: '#SPILL!'"),
        ("1;2\n#NV;4\n5;6\n", "line 2, value 1: '#NV'"),
        ("1,2\n,\n5,6\n", "line 2 has 0 values"),
        ('1\n""\n3\n', "line 2 has 0 values"),
        ("1\u202f234\t2\u202f000\n", "thousands separator"),
        ("1 234\t2 000\n", "values or thousands"),
        ("[[[1, 2]], [[3, 4]]]", "do not make one matrix"),
        ("1,2;\n3,4;\n", "a row or a number"),
        ("[1,,2;3,,4]", "a cell is empty"),
        ("x\n1\n\n3\n", "line 3: the cell is empty"),
        ("1,2\n3\n", "line 2 has 1 values, but line 1 has 2"),
        ("1,,2\n3,4,5\n", "line 1, value 2: the cell is empty"),
        (",2,3\n4,5,6\n", "line 1, value 1: the cell is empty"),
        ("1,x\n3,4\n", "line 1, value 2: 'x' is not a number"),
        ("#N/A,2\n3,4\n", "line 1, value 1: '#N/A'"),
        ("NA,1\nNA,2\n", "'NA' is not a number"),
        ("1.2.3\n4\n", "'1.2.3' is not a number"),
        ("1_0,2\n", "'1_0' is not a number"),
        ("1+2i,2\n", "is not a number"),
        ("1,2\n3,4\nTotal,6\n", "line 3, value 1: 'Total'"),
        ("1,234\t5\n", "could be a fraction or thousands"),
        ("1.234;5\n", "could be a fraction or thousands"),
        ('"1,234.5",2\n', "one decimal mark"),
        ("x,y\n", "no numbers"),
        ("\n\n", "no numbers"),
        ("abcd\0", "not a .npy"),
    ],
)
def test_doubt_is_an_error_that_names_the_place(text, words):
    with pytest.raises(BadFile, match=words):
        read_text(text.encode(), print)
