"""The call of include/convolutions.h that carries out a product, for each trial of a tile."""

from brainlearn.backends.kernels import Names
from brainlearn.lowering import ConvolutionProduct, Span, Towards


def convolution_lines(product: ConvolutionProduct, names: Names, each_trial: str) -> list[str]:
    def start(span: Span) -> str:
        return f"{names.pointer(span.array)} + {span.start}"

    sizes, form, events = product.arrangement, product.arrangement.convolution, product.events
    windows = (f"Windows<{', '.join(map(str, each))}>" for each in sizes.windows)
    shape = ", ".join(map(str, [form.channels, form.filters, sizes.depth, *windows]))
    arguments = [start(product.output)]
    arguments += [start(product.input)] * (product.towards is not Towards.TARGETS)
    arguments.append(f"{names.pointer(events.array)}, {events.start}" if events else "nullptr, 0")
    if product.towards is not Towards.KERNEL:
        arguments += map(names.pointer, filter(None, (product.matrix, product.panels)))
    return [
        "const int trial = at.first_trial;  // whose images serve the whole tile",
        f"real* const images = {names.pointer(product.images)};",
        each_trial,
        f"    Convolution<{shape}>::to_{product.towards.value}({', '.join(arguments)}, images);",
    ]
