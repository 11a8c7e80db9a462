//! What the layers that vary images have in common.

use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::create::iota;
use crate::keras::builder::{Builder, giving};
use crate::keras::config::options::Options;
use crate::keras::layers::layout::Layout;
use crate::keras::unit::Apply;
use crate::random::Generator;
use crate::{
    Dim, Result, Tensor, clip_by_value, exp, expand_dims, less, nn, reduce_sum, reshape, sign,
};
use crate::{select, square, squeeze, tile};

/// A change to a batch of images, whose channels are last.
pub(super) type Effect = Box<dyn Fn(Tensor, &Generator) -> Result<Tensor> + Send + Sync>;

/// Makes an effect from a layer's options.
pub(super) type Recipe = fn(&Options) -> Result<Effect>;

pub(super) fn effect(
    change: impl Fn(Tensor, &Generator) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Effect> {
    Ok(Box::new(change))
}

/// The layer that has this effect in training.
pub(super) fn in_training(builder: &mut Builder, recipe: Recipe) -> Result<Apply> {
    layer(builder, recipe, false)
}

/// The layer that has this effect in either mode.
pub(super) fn always(builder: &mut Builder, recipe: Recipe) -> Result<Apply> {
    layer(builder, recipe, true)
}

fn layer(builder: &mut Builder, recipe: Recipe, is_always: bool) -> Result<Apply> {
    let (effect, layout) = (recipe(&builder.options)?, Layout::of(&builder.options)?);
    let generator = builder.generator()?;
    giving(move |call| match is_always || call.is_training {
        true => on_batch(call.floats()?, layout, |x| effect(widen(x), &generator)),
        false => call.floats(),
    })
}

/// Applies `op` to images, or to one image, as a batch whose channels are last.
pub(super) fn on_batch(
    x: Tensor,
    layout: Layout,
    op: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if x.rank()? == 3 {
        return Ok(squeeze(layout.around(expand_dims(x, 0), op)?, 0));
    }
    x.shape()?.of_rank::<4>("a batch of images")?;
    layout.around(x, op)
}

/// A range of numbers to draw from.
#[derive(Clone, Copy)]
pub(super) struct Span(pub(super) f64, pub(super) f64);

impl Span {
    /// The option `name`, in which a lone number stands for what `of_one` makes of it.
    pub(super) fn of(options: &Options, name: &str, of_one: fn(f64) -> Self) -> Result<Self> {
        match options.or(name, vec![0.0f64])?[..] {
            [one] => Ok(of_one(one.abs())),
            [a, b] => Ok(Self(a.min(b), a.max(b))),
            _ => Err(options.refusal(name)),
        }
    }

    pub(super) fn up_to(most: f64) -> Self {
        Self(0.0, most)
    }

    pub(super) fn either_way(most: f64) -> Self {
        Self(-most, most)
    }

    /// The option `value_range`.
    pub(super) fn of_values(options: &Options) -> Result<Self> {
        let is_given = !options.json("value_range").is_null();
        if is_given { Self::of(options, "value_range", Self::up_to) } else { Ok(Self(0.0, 255.0)) }
    }

    pub(super) fn width(self) -> f64 {
        self.1 - self.0
    }

    /// A number for each of `images`, as `[batch, 1, 1, 1]`.
    pub(super) fn draw(self, images: &Tensor, generator: &Generator) -> Tensor {
        let shape = [images.dim(0), 1.into(), 1.into(), 1.into()];
        generator.uniform(shape, 0, 1, images.dtype()) * self.width() + self.0
    }

    /// `changed` for some of `images`, each with a probability that is drawn from this span.
    pub(super) fn sometimes(
        self,
        changed: Tensor,
        images: Tensor,
        generator: &Generator,
    ) -> Tensor {
        let chance = self.draw(&images, generator);
        select(less(Self::up_to(1.0).draw(&images, generator), chance), changed, images)
    }

    pub(super) fn clip(self, x: Tensor) -> Tensor {
        clip_by_value(x, self.0, self.1)
    }

    /// Applies `op` to values of this range as values from 0 to `top`.
    pub(super) fn rescaled(
        self,
        x: Tensor,
        top: f64,
        op: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if (self.0, self.1) == (0.0, top) {
            return op(x);
        }
        Ok(op((x - self.0) / self.width() * top)? / top * self.width() + self.0)
    }
}

/// 1 or -1 for each of `images`.
pub(super) fn any_sign(images: &Tensor, generator: &Generator) -> Tensor {
    sign(Span::either_way(1.0).draw(images, generator))
}

/// The place of each cell along `axis` of `images`, in a shape that broadcasts over them.
pub(super) fn places(images: &Tensor, axis: usize) -> Tensor {
    let mut shape = vec![Dim::from(1); 4];
    shape[axis] = images.dim(axis as isize);
    reshape(cast_if_needed(iota(&shape[axis]), images.dtype()), shape)
}

pub(super) fn extent(images: &Tensor, axis: isize) -> Tensor {
    images.dim(axis).to_tensor(images.dtype())
}

/// Filters each channel with the matrix `kernel`. Outside the image there are zeros.
pub(super) fn filtered(images: &Tensor, kernel: Tensor) -> Tensor {
    let kernel = expand_dims(expand_dims(cast_if_needed(kernel, images.dtype()), -1), -1);
    let kernel = tile(kernel, [1.into(), 1.into(), images.dim(3), 1.into()]);
    nn::depthwise_conv2d(images, kernel, [1, 1], nn::Padding::Same)
}

/// A Gaussian blur whose kernel has these `sizes` and `deviations`, down and across.
pub(super) fn blurred(images: &Tensor, sizes: [usize; 2], deviations: [Tensor; 2]) -> Tensor {
    let line = |axis: usize| {
        let distances = cast_if_needed(iota(&sizes[axis].into()), images.dtype())
            - (sizes[axis] - 1) as f64 / 2.0;
        let weights = exp(square(distances / &deviations[axis]) * -0.5);
        expand_dims(&weights / reduce_sum(&weights, ..), 1 - axis as isize)
    };
    filtered(&filtered(images, line(0)), line(1))
}
