"""ONNX models built from their published architectures, in the forms that exporters write, with seeded weights."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RUNTIME = "com.microsoft"


class Graph:
    """`graph.Relu(x)` adds a node and gives its output's name. A number, list or array becomes a constant."""

    def __init__(self, opset=17, seed=0, weights=True):
        self.opset, self.weights = opset, weights
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []

    def input(self, name, shape, element=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype.kind == "f" else value
        self.initializers.append(numpy_helper.from_array(value, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, terms=1, around=0.0):
        """Without `weights`, it has a shape and no values, as in a stripped file."""
        if self.weights:
            return self.constant(around + (self.random.random(shape, np.float32) * 2 - 1) * math.sqrt(3 / terms))
        self.initializers.append(
            TensorProto(name=f"w{len(self.initializers)}", dims=shape, data_type=TensorProto.FLOAT)
        )
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            results = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, names, results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def save(self, path, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "model", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1), helper.make_opsetid(RUNTIME, 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=self.functions), path)
        return path


def conv_norm(graph, x, channels, filters, side, stride=1, groups=1):
    weight = graph.weight(filters, channels // groups, side, side, terms=channels // groups * side * side)
    y = graph.Conv(x, weight, strides=[stride] * 2, pads=[side // 2] * 4, group=groups)
    gamma, beta, mean, variance = (graph.weight(filters, terms=50, around=around) for around in (1, 0, 0, 1))
    return graph.BatchNormalization(y, gamma, beta, mean, variance)


def linear(graph, x, inputs, outputs):
    return graph.Add(graph.MatMul(x, graph.weight(inputs, outputs, terms=inputs)), graph.weight(outputs, terms=50))


def small_cnn(path):
    graph = Graph()
    x = graph.Relu(conv_norm(graph, graph.input("image", [2, 3, 12, 12]), 3, 16, 3))
    x = graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = graph.Relu(graph.Add(conv_norm(graph, x, 16, 16, 3), x))
    x = graph.Flatten(graph.Relu(conv_norm(graph, x, 16, 8, 3, stride=2)))
    x = graph.Gemm(x, graph.weight(10, 72, terms=72), graph.weight(10), transB=1)
    return graph.save(path, graph.Softmax(x))


def resnet18(path, side=224, width=64, weights=True):
    """He et al., Deep Residual Learning for Image Recognition, table 1."""
    graph = Graph(weights=weights)
    x = graph.Relu(conv_norm(graph, graph.input("image", [1, 3, side, side]), 3, width, 7, stride=2))
    x, channels = graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for filters in (width << stage for stage in range(4) for _ in range(2)):
        stride = filters // channels
        y = graph.Relu(conv_norm(graph, x, channels, filters, 3, stride))
        y = conv_norm(graph, y, filters, filters, 3)
        x = graph.Relu(graph.Add(y, x if stride == 1 else conv_norm(graph, x, channels, filters, 1, stride)))
        channels = filters
    x = graph.Flatten(graph.GlobalAveragePool(x))
    return graph.save(path, graph.Gemm(x, graph.weight(1000, channels, terms=channels), graph.weight(1000), transB=1))


def layer_norm(graph, x, width):
    """Operator sets before 17 spell it out."""
    gamma, beta = graph.weight(width, terms=50, around=1), graph.weight(width, terms=50)
    if graph.opset >= 17:
        return graph.LayerNormalization(x, gamma, beta)
    centred = graph.Sub(x, graph.ReduceMean(x, axes=[-1]))
    deviation = graph.Sqrt(graph.Add(graph.ReduceMean(graph.Pow(centred, 2.0), axes=[-1]), 1e-5))
    return graph.Add(graph.Mul(graph.Div(centred, deviation), gamma), beta)


def size_of(graph, x, axis):
    return graph.Unsqueeze(graph.Gather(graph.Shape(x), axis), [0])


def block(graph, x, width, heads, causal):
    """GPT-2's block. Shapes and the mask's corner are worked out in the graph, as a traced export does."""
    batch, tokens = size_of(graph, x, 0), size_of(graph, x, 1)
    by_head = graph.Concat(batch, tokens, [heads], [width // heads], axis=0)
    parts = graph.Split(linear(graph, layer_norm(graph, x, width), width, 3 * width), [width] * 3, axis=2, outputs=3)
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    q, k, v = (
        graph.Transpose(graph.Reshape(part, by_head), perm=perm) for part, perm in zip(parts, orders, strict=True)
    )
    scores = graph.Div(graph.MatMul(q, k), math.sqrt(width // heads))
    mask = graph.Slice(causal, [0, 0], graph.Concat(tokens, tokens, axis=0), [2, 3])
    attention = graph.Softmax(graph.Where(mask, scores, np.finfo(np.float32).min), axis=-1)
    context = graph.Transpose(graph.MatMul(attention, v), perm=[0, 2, 1, 3])
    x = graph.Add(linear(graph, graph.Reshape(context, graph.Shape(x)), width, width), x)
    y = linear(graph, layer_norm(graph, x, width), width, 4 * width)
    inner = graph.Mul(graph.Add(y, graph.Mul(graph.Pow(y, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    y = graph.Mul(graph.Mul(y, 0.5), graph.Add(graph.Tanh(inner), 1.0))
    return graph.Add(x, linear(graph, y, 4 * width, width))


def transformer_block(path, tokens=16, width=32, heads=2, opset=17):
    graph = Graph(opset)
    causal = graph.constant(np.tri(tokens, dtype=bool)[None, None])
    return graph.save(path, block(graph, graph.input("x", [1, tokens, width]), width, heads, causal))


def gpt2(path, layers=12, width=768, heads=12, words=50257, context=1024, opset=17, weights=True):
    """Radford et al., Language Models are Unsupervised Multitask Learners; the defaults are the small model's."""
    graph = Graph(opset, weights=weights)
    ids = graph.input("input_ids", ["batch", "tokens"], TensorProto.INT64)
    embeddings = graph.weight(words, width, terms=width)
    positions = graph.Range(0, graph.Gather(graph.Shape(ids), 1), 1)
    x = graph.Add(graph.Gather(embeddings, ids), graph.Gather(graph.weight(context, width, terms=width), positions))
    causal = graph.constant(np.tri(context, dtype=bool)[None, None])
    for _ in range(layers):
        x = block(graph, x, width, heads, causal)
    return graph.save(path, graph.MatMul(layer_norm(graph, x, width), graph.Transpose(embeddings)))


def runtime_outputs(path, inputs):
    """What onnxruntime gives, by output name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def counted_macs(path):
    """Multiply-adds from the shapes that ONNX's whole-graph inference gives, for a model with fixed sizes."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False), data_prop=True)
    graph = model.graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in infos}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    total = 0
    for node in graph.node:
        if node.op_type == "Conv":
            total += math.prod(shapes[node.output[0]]) * math.prod(shapes[node.input[1]][1:])
        elif node.op_type == "MatMul":
            total += math.prod(shapes[node.output[0]]) * shapes[node.input[0]][-1]
        elif node.op_type == "Gemm":
            total += shapes[node.output[0]][1] * math.prod(shapes[node.input[0]])
    return total


def listed_macs(path, dims):
    """Multiply-adds of a layer list with one header line, by SCALE-Sim's conventions and nothing of the reader's."""
    total = 0
    for line in path.read_text(encoding="utf-8-sig").splitlines()[1:]:
        name, *cells = line.strip().replace("\t", ",").replace(" ", "").split(",")
        sizes = [int(dims.get(cell, cell)) for cell in cells[:8] if cell.isdigit() or cell in dims]
        if len(sizes) >= 7:
            height, width, rows, columns, channels, filters, stride, *batch = sizes
            places = math.ceil((height - rows + stride) / stride) * math.ceil((width - columns + stride) / stride)
            total += places * rows * columns * channels * filters * math.prod(batch)
        elif name:
            total += math.prod(sizes)
    return total
