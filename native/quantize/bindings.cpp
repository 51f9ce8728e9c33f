// The module forerun._quantize.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "encoders.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace forerun::quantize;

template <class T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

NB_MODULE(_quantize, module) {
    const EncoderSet set = usable_encoder_sets().back();
    nb::list types;
    for (size_t i = 0; i < set.count; ++i) types.append(set.encoders[i].type);
    module.attr("TYPES") = nb::tuple(types);
    module.def(
        "encode",
        [set](int source, Array<const uint8_t> values, int type, Array<const float> importance, Array<uint8_t> out) {
            const nb::gil_scoped_release unlocked;
            return encode(set, source, {values.data(), values.size()}, type, {importance.data(), importance.size()},
                          {out.data(), out.size()});
        },
        "source"_a, "values"_a.noconvert(), "type"_a, "importance"_a, "out"_a.noconvert());
}
