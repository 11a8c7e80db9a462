//! Pooling over one, two or three axes.

use super::layout::Layout;
use crate::engine::error::ensure;
use crate::keras::builder::{Builder, Class, giving, known_size};
use crate::keras::unit::Apply;
use crate::layers::{
    AveragePooling, GlobalAveragePooling, GlobalMaxPooling, Layer, MaxPooling, Mode,
};
use crate::nn::Padding;
use crate::{Result, SliceItem, Tensor, concat, keep_dims, reduce_max, reduce_mean};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "MaxPooling1D MaxPooling2D MaxPooling3D AveragePooling1D AveragePooling2D AveragePooling3D",
        "pool_size strides padding data_format",
        |builder| match builder.rank() {
            1 => windowed::<1>(builder),
            2 => windowed::<2>(builder),
            _ => windowed::<3>(builder),
        },
    ),
    Class::new(
        "GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D GlobalAveragePooling1D \
         GlobalAveragePooling2D GlobalAveragePooling3D",
        "data_format keepdims",
        global,
    )
    .arguments("inputs mask"),
    Class::new(
        "AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D AdaptiveAveragePooling1D \
         AdaptiveAveragePooling2D AdaptiveAveragePooling3D",
        "output_size data_format",
        adaptive,
    ),
];

/// The most windows of an adaptive pooling along one axis, each of which is an op.
const MAX_WINDOWS: usize = 4096;

fn windowed<const N: usize>(builder: &mut Builder) -> Result<Apply> {
    let options = &builder.options;
    let size = options.sizes("pool_size", N, &[2])?;
    let [strides, size] = [options.sizes("strides", N, &size)?, size]
        .map(|sizes| std::array::from_fn::<_, N, _>(|axis| sizes[axis]));
    let padding =
        options.choice("padding", &[("valid", Padding::Valid), ("same", Padding::Same)])?;
    let pooling: Box<dyn Layer + Send + Sync> = match builder.class.contains("Max") {
        true => Box::new(MaxPooling::new(size).strides(strides).padding(padding)),
        false => Box::new(AveragePooling::new(size).strides(strides).padding(padding)),
    };
    let layout = Layout::of(options)?;
    giving(move |call| layout.around(call.floats()?, |x| Ok(pooling.forward(x, Mode::Inference))))
}

fn global(builder: &mut Builder) -> Result<Apply> {
    let (layout, keeps_axes) = (Layout::of(&builder.options)?, builder.options.flag("keepdims")?);
    let pooling: Box<dyn Layer + Send + Sync> = match builder.class.contains("Max") {
        true => Box::new(GlobalMaxPooling::new().keepdims(keeps_axes)),
        false => Box::new(GlobalAveragePooling::new().keepdims(keeps_axes)),
    };
    let takes_mask = builder.class == "GlobalAveragePooling1D";
    giving(move |call| {
        let (x, mask) = (layout.to_last(call.floats()?)?, call.mask().filter(|_| takes_mask));
        let (pooled, _) = pooling.forward_masked(x, mask, Mode::Inference);
        if keeps_axes { layout.back(pooled) } else { Ok(pooled) }
    })
}

/// A box's maximum or mean is that of its rows' own, so the axes are pooled in turn.
fn adaptive(builder: &mut Builder) -> Result<Apply> {
    let counts = builder.options.sizes("output_size", builder.rank(), &[])?;
    let fits = counts.iter().all(|&count| count <= MAX_WINDOWS);
    ensure!(fits, TooLarge, "an axis is pooled to at most {MAX_WINDOWS} cells");
    let (layout, is_max) = (Layout::of(&builder.options)?, builder.class.contains("Max"));
    let pool_axis = move |x: Tensor, (axis, &count): (usize, &usize)| {
        let len = known_size(&x, axis as i64)?;
        let window = |index: usize| {
            let cells = index * len / count..((index + 1) * len).div_ceil(count);
            let cells = x.slice(SliceItem::from(cells).on_axis(axis));
            if is_max {
                reduce_max(cells, keep_dims(axis))
            } else {
                reduce_mean(cells, keep_dims(axis))
            }
        };
        Ok(concat((0..count).map(window), axis as isize))
    };
    giving(move |call| layout.around(call.floats()?, |x| (1..).zip(&counts).try_fold(x, pool_axis)))
}
