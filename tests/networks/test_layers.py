import re

import numpy as np
import pytest
from support.models import listed_macs
from support.paths import CASES, SHARED

from meshloom.errors import BadInput
from meshloom.frontend.layers import read_layers
from meshloom.interp.graph import GraphRun
from meshloom.transform.fusion import fuse
from meshloom.transform.to_matmul import to_matmul

LAYER_LISTS = SHARED / "layers"
CONV = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, Strides,"


@pytest.fixture
def read(tmp_path):
    def network(text, **dims):
        (tmp_path / "list.csv").write_bytes(text.encode())
        return read_layers(tmp_path / "list.csv", dims)

    return network


def shapes(network):
    gemms = [(call.name, to_matmul(call.callee).callee) for call in fuse(network.graph).rewrite.result.nodes]
    return [(name, gemm.batch, gemm.m, gemm.n, gemm.k) for name, gemm in gemms]


@pytest.mark.parametrize(
    "text",
    [
        "Layer,M,N,K\na,1024,2,3\nb,4,5,6\n",
        "\ufeffLayer, M, N, K,\r\na, 1024, 2, 3,\r\nb, 4, 5, 6,",
        "a,1024,2,3\rb,4,5,6",
        "sep=;\nLayer;M;N;K\na;1024,0;2;3\nb;4;5;6\n",
        "Layer\tM\tN\tK\t\na\t1024\t2\t3\t\nb\t4\t5\t6\n",
        'My model\nSaved,today\n,,,\nLayer,M,N,K\n,,,\n"a","1,024",2.0,3\nDecoder,\nb,4,5,6\nTotal,1028,7,9\n',
        "# sizes, 1, 2, 3\nLayer,M,N,K\na,1.024E+03,2,3,# first\n#c,7,8,9\nb,4,5,6 # last\n",
        "K,N,M,Layer\n3,2,1024,a\n6,5,4,b\n",
        "Layer,M,N,K\na,1024,2,3\nLayer,M,K,N\nb,4,6,5\n",
        "Layer,M,N,K,Remark\na,1024,2,3,7\nb,4,5,6,slow\n",
        "Layer,M,N,K,#MACs\na,1024,2,3,6144\nb,4,5,6,120\n",
        "# Layer,M,K,N\na,1024,3,2\nb,4,6,5\n",
        "Layer,M,N,K\n# Layer,M,K,N\na,1024,2,3\nb,4,5,6 # was 4, 7\n",
        ",Layer,M,N,K\n0,a,1024,2,3\n1,b,4,5,6\n",
        "#,Layer,M,N,K\n1,a,1024,2,3\n2,b,4,5,6\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(read, text):
    assert shapes(read(text)) == [("a", 1, 1024, 2, 3), ("b", 1, 4, 5, 6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Layer,M,N,K\na,1,2,3\nb,4,5\n", "list.csv:3: the row has no value for k"),
        ("Layer,M,N,K\na,0,2,3\n", "list.csv:2: m must be a whole number from 1 to 67,108,864, not '0'"),
        ("Layer,M,N,K\na,1.000,2,3\n", "not '1.000'"),
        ("Layer,M,N,K\na,1.02E+03,2,3\n", "not '1.02E+03'"),
        ("Layer,M,N,K\na,1,024,2,3\n", "not '024'"),
        ("Layer,M,N,K,Batch\na,1,2,3,#REF!\n", "not '#REF!'"),
        ("Layer,M,N,K\na,1,2,3,4,5\n", "list.csv:2: the value '5' in column 6 has no heading"),
        ("Layer,M,N,K\na,1,2,3\nb 4 5 6\n", "list.csv:3: the row has no value for m"),
        ('Layer,M,N,K\n"a,1,2,3\nb,4,5,6\n', "a quotation mark on an earlier line is not closed"),
        ("a,9,9,3,3,4,4,1\nb,9,9,3\n", "list.csv:2: the row has no value for filter width"),
        ("a,1,2\n", "list.csv:1: this row has 3 cells, and no header is above it"),
        (f"{CONV}\na,2,2,3,3,1,1,1\n", "list.csv:2: the 3x3 filter is larger than the 2x2 input"),
        (f"{CONV} Pad top\na,9,9,3,3,1,1,1,1\n", "list.csv:1: the column 'Pad top' is not one of a layer list's"),
        (f"{CONV} Groups\na,9,9,3,3,4,6,1,4\n", "list.csv:2: 4 groups must divide the 4 channels and the 6 filters"),
        (f"{CONV} Dilation\na,4,4,3,3,1,1,1,2\n", "list.csv:2: the 3x3 filter, dilated by 2, is larger than the 4x4"),
        (f"{CONV} Padding\na,9,9,3,3,1,1,1,-1\n", "list.csv:2: padding must be a whole number from 0"),
        (f"{CONV} Padding\na,9,9,3,3,1,1,1\n", "list.csv:2: the row has no value for padding"),
        (f"{CONV} stride_h, stride_w\na,9,9,3,3,1,1,1,1,2\n", "list.csv:1: the stride is given for both sides"),
        ("name,rows,columns,depth\na,1,2,3\n", "list.csv:1: this line looks like a header, but it must name each"),
        ("op,H,W,R,S,depth,filters,step\na,9,9,3,3,1,1,1\n", "each of these once: channels. If it is a layer"),
        ("Layer,M,N,K\na,1,2,3\nLayer,M,N,depth\nb,1,2,3\n", "list.csv:3: this line looks like a header"),
        (f"{CONV}\na,9000,9000,1,1,1,1,1\n", "list.csv:2: a GEMM's m must be from 1 to"),
        ("set,m,n,k,a_t,b_t\na,1,2,3,maybe,false\n", "list.csv:2: a_t must be true or false, not 'maybe'"),
        ("Layer,M,N,K\na,1,2,3\nb,M,N,K\n", "list.csv:3: no value for the symbolic size M, N, K; give --dim M=N"),
        ("Count,M,N,K\n12,1,2,3\n", "list.csv:1: the column 'Count' is not"),
        ("Layer,M,N,K,# heads\na,1,2,3,12\n", "list.csv:1: the column '# heads' is not"),
        ("Layer,M,N,K\n", "it lists no layers"),
    ],
)
def test_a_malformed_list_names_its_line(read, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text)


def test_what_is_not_read_is_said(read):
    network = read("Title\nLayer,M,N,K,Sparsity,Owner\na,1,2,3,2:4,x\nb,1,2,3,1:1\nTotal,2,4,6\n")
    assert network.notes == (
        "Lines that are titles or totals, not layers: 1, 5.",
        "Columns that are not read: Owner.",
        "Sparsity is not modelled: 1 of the 2 layers give one, and run dense.",
    )


def test_a_further_column_is_a_batch_or_a_sparsity(read):
    network = read("a,9,9,3,3,4,5,1,2\nb,9,9,3,3,4,5,1,2:4\n")
    assert shapes(network) == [("a", 1, 98, 5, 36), ("b", 1, 49, 5, 36)]
    assert [note.split(":")[0] for note in network.notes] == [
        "A column with no heading is read as the batch size of 1 of the layers.",
        "Sparsity is not modelled",
    ]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("B,M,N,K\n12,1,2,3\nB,M,N,K\n", (12, 1, 2, 3)),
        ("N,H,W,R,S,C,K\n8,9,9,3,3,4,5\n", (1, 8 * 49, 5, 36)),
        ("W,H,C,N,K,S,R,pad_w,pad_h,wstride,hstride\n700,161,1,4,32,20,5,0,0,2,2\n", (1, 4 * 79 * 341, 32, 100)),
        ("name,H,W,R,S,C,K,Stride (H),Stride (W)\na,9,11,3,3,4,5,1,2\n", (1, 7 * 5, 5, 36)),
        ("name,H,W,R,S,C,K,stride,stride x\na,9,11,3,3,4,5,1,2\n", (1, 7 * 5, 5, 36)),
        ('name,H,W,R,S,C,K,stride,padding\na,9,11,3,3,4,5,1x2,"(1, 0)"\n', (1, 9 * 5, 5, 36)),
        ("name,H,W,R,S,C,K,stride,padding\na,224,224,7,7,3,64,2,3\n", (1, 112 * 112, 64, 147)),
        ("name,H,W,R,S,C,K,stride,padding\na,9,10,3,3,4,5,2,SAME\n", (1, 25, 5, 36)),
        ("Layer,B,M,N,K\na,12,1,2,3\n", (12, 1, 2, 3)),
        ("Layer,H,W,C,K,R,S,Stride\na,9,9,4,5,3,3,1\n", (1, 49, 5, 36)),
        ("Layer,H,W,R,S,#Channels,#Filters,Stride\na,9,9,3,3,4,5,1\n", (1, 49, 5, 36)),
    ],
)
def test_short_headings(read, text, shape):
    assert shapes(read(text))[0][1:] == shape


def test_a_hash_and_a_digit_is_a_name(read):
    assert [layer.name for layer in read_layers(CASES / "hash_names.csv").graph.nodes] == ["#1", "#2", "b"]
    assert [layer.name for layer in read(",name,M,N,K\n0,#1,1,2,3\n1,conv #2,1,2,3\n").graph.nodes] == ["#1", "conv #2"]


@pytest.mark.parametrize(
    "text",
    [
        "name,M,N,K\na,1,2,3\n#b,4,5,6\n# a remark, in words\n",
        "name;M;N;K\r\na;1;2;3\r\n # b; T; 5; 6\r\n",
        "M,N,K\n1,2,3\n#4,5,6\n",
        "M,N,K\n1,2,3\n# 4,5,6\n",
    ],
)
def test_a_layer_that_is_commented_out_gets_a_note(read, text):
    network = read(text)
    assert (network.macs, network.notes) == (6, ("Lines whose layers are commented out with #, and do not run: 3.",))


def test_two_strides():
    assert read_layers(CASES / "two_strides.csv").macs == 19_796_480


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_strides_padding_dilation_and_groups_give_the_convolution(read, groups):
    header = "name,H,W,R,S,C,filters,stride_h,stride_w,pad_h,pad_w,dilation_h,dilation_w,groups"
    graph = read(f"{header}\na,8,9,3,2,4,8,2,1,1,2,1,3,{groups}\n").graph
    random = np.random.default_rng(0)
    a, b = (random.normal(size=operand.shape) for operand in graph.tensors[:2])
    image, filters = (b[0], a) if groups > 1 else (a[0].transpose(2, 0, 1), b.transpose(3, 2, 0, 1))
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (1, 1), (2, 2)]), (3, 4), (1, 2))
    patches = patches[:, ::2, :, :, ::3].reshape(groups, -1, 4, 10, 3, 2)
    expected = np.einsum("gchwrs,gfcrs->gfhw", patches, filters.reshape(groups, -1, 4 // groups, 3, 2))
    expected = expected if groups > 1 else expected[0].transpose(1, 2, 0)
    assert np.allclose(GraphRun().graph(graph, {"A1": a, "B1": b})["C1"].ravel(), expected.ravel())


def test_deepbench_transposes(read):
    a, b, _ = read("set,m,n,k,a_t,b_t\ntraining,4,5,6,TRUE,false\n").graph.tensors
    assert (a.shape, b.shape) == ((6, 4), (6, 5))


def test_symbolic_sizes(read):
    assert shapes(read("Layer,M,N,K\na,T,2,T\n", T=7)) == [("a", 1, 7, 2, 7)]
    with pytest.raises(BadInput, match="no symbolic size 'token'; did you mean 'tokens'"):
        read("a,tokens,2,3\n", token=7)


@pytest.mark.parametrize("name", ["plain", "DP"])
def test_a_row_is_the_convolution_that_it_describes(read, name):
    """At stride 2 the last window overhangs the 6 rows, and reads zeros."""
    graph = read(f"{CONV}\n{name},6,5,3,3,2,4,2\n").graph
    random = np.random.default_rng(0)
    a, b = (random.normal(size=operand.shape) for operand in graph.tensors[:2])
    image = np.pad(b[0] if name == "DP" else a[0].transpose(2, 0, 1), [(0, 0), (0, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))[:, ::2, ::2]
    if name == "DP":
        expected = np.einsum("chwrs,cfrs->cfhw", patches, a.reshape(2, 4, 3, 3))
    else:
        expected = np.einsum("chwrs,rscf->hwf", patches, b)
    assert np.allclose(GraphRun().graph(graph, {"A1": a, "B1": b})["C1"].ravel(), expected.ravel())


@pytest.mark.skipif(not LAYER_LISTS.is_dir(), reason="the shared data is absent")
def test_real_lists_have_the_multiply_adds_of_an_independent_count():
    files = sorted(LAYER_LISTS.glob("*.csv"))
    assert files
    for path in files:
        dims = {"B": 4, "H": 128, "D": 64} if "template" in path.name else {}
        assert read_layers(path, dims).macs == listed_macs(path, dims), path.name
