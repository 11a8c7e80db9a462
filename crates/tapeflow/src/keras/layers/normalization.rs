//! Normalisation by a batch's statistics, or by each example's.

use super::layout::{Layout, spread_over};
use crate::engine::error::ensure;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::dims::product;
use crate::keras::builder::{Builder, Class, giving, sizes_of};
use crate::keras::call::Flow;
use crate::keras::config::options::Options;
use crate::keras::custom::mode;
use crate::keras::unit::Apply;
use crate::layers::{BatchNorm, Layer};
use crate::math::rsqrt;
use crate::{
    Aggregation, Axes, DType, Result, Synchronization, Tensor, Variable, clip_by_value, keep_dims,
    maximum,
};
use crate::{nn, reduce_mean, reduce_sum, reshape, sqrt, square, stop_gradient};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "BatchNormalization",
        "axis momentum epsilon center scale beta_* gamma_* moving_mean_initializer \
         moving_variance_initializer synchronized renorm renorm_clipping renorm_momentum",
        batch,
    )
    .passing_masks()
    .taking_inputs_as_they_are(),
    Class::new("LayerNormalization", "axis epsilon center scale rms_scaling beta_* gamma_*", layer)
        .passing_masks(),
    Class::new("GroupNormalization", "groups axis epsilon center scale beta_* gamma_*", group)
        .passing_masks(),
    Class::new("RMSNormalization", "axis epsilon", |builder| {
        let (over, epsilon) = (Over::of(builder)?, builder.options.or("epsilon", 1e-6)?);
        let scale = builder.weight("scale", &over.sizes)?;
        giving(move |call| {
            let x = widen(call.floats()?);
            let factor = rsqrt(reduce_mean(square(&x), keep_dims(over.axes.clone())) + epsilon);
            Ok(over.scaled(x * factor, Some(&scale), None))
        })
    })
    .arguments("x"),
    Class::new("UnitNormalization", "axis", |builder| {
        let axes = builder.axes("axis", -1)?;
        giving(move |call| Ok(unit_length(call.floats()?, axes.clone(), 1e-12)))
    })
    .passing_masks(),
];

/// `x` over its norm along `axes`, or over `epsilon` if that is more.
pub(super) fn unit_length(x: Tensor, axes: impl Into<Axes>, epsilon: f64) -> Tensor {
    let x = widen(x);
    rsqrt(maximum(reduce_sum(square(&x), keep_dims(axes)), epsilon * epsilon)) * x
}

/// The axes that a layer's scale and offset have.
struct Over {
    axes: Vec<usize>,
    sizes: Vec<usize>,
    rank: usize,
}

impl Over {
    fn of(builder: &Builder) -> Result<Self> {
        let mut axes = builder.axes("axis", -1)?;
        axes.sort_unstable();
        let sizes = axes.iter().map(|&axis| builder.size(axis as i64)).collect::<Result<_>>()?;
        Ok(Self { axes, sizes, rank: builder.shape()?.rank() })
    }

    /// The layout whose channels are on the only axis.
    fn layout(&self) -> Result<Layout> {
        ensure!(self.axes.len() == 1, Unsupported, "the layer takes one axis, not {:?}", self.axes);
        Ok(Layout::with_channels_on(self.axes[0], self.rank))
    }

    fn gamma_and_beta(&self, builder: &mut Builder) -> Result<[Option<Variable>; 2]> {
        let gamma = builder.weight_if("scale", "gamma", &self.sizes)?;
        Ok([gamma, builder.weight_if("center", "beta", &self.sizes)?])
    }

    fn scaled(&self, x: Tensor, gamma: Option<&Variable>, beta: Option<&Variable>) -> Tensor {
        let spread = |weight: &Variable| match self.axes[..] == [self.rank - 1] {
            true => widen(weight.value()),
            false => {
                reshape(widen(weight.value()), spread_over(&self.axes, &self.sizes, self.rank))
            }
        };
        let x = gamma.into_iter().fold(x, |x, gamma| x * spread(gamma));
        beta.into_iter().fold(x, |x, beta| x + spread(beta))
    }
}

fn batch(builder: &mut Builder) -> Result<Apply> {
    let (over, options) = (Over::of(builder)?, builder.options.clone());
    let layout = over.layout()?;
    let (momentum, epsilon) = (options.or("momentum", 0.99)?, options.or("epsilon", 1e-3)?);
    let [gamma, beta] = over.gamma_and_beta(builder)?;
    let mut statistic = |name| {
        let variable = Variable::uninitialized(builder.dtype.computed_as(), &over.sizes[..])
            .name(builder.path_of(name))
            .synchronization(Synchronization::OnRead)
            .aggregation(Aggregation::Mean);
        variable.build().map(|variable| builder.store(name, variable))
    };
    let moving = [statistic("moving_mean")?, statistic("moving_variance")?];
    let renorm = match options.flag("renorm")? {
        true => Some(Renorm {
            affine: [gamma.clone(), beta.clone()],
            moving: moving.clone(),
            moving_deviation: statistic("moving_stddev")?,
            reference: [statistic("renorm_mean")?, statistic("renorm_stddev")?],
            clipping: Options::from(options.json("renorm_clipping")),
            momenta: [momentum, options.or("renorm_momentum", 0.99)?],
            epsilon,
        }),
        false => None,
    };
    let mut norm = BatchNorm::of([gamma, beta], moving, builder.dtype, momentum, epsilon)?;
    // These are the cases in which Keras 2 takes TensorFlow's fused op, which has no mask.
    norm.is_unbiased = builder.version.is_keras_2()
        && matches!(over.rank, 4 | 5)
        && [1, over.rank - 1].contains(&over.axes[0])
        && builder.dtype != DType::F64;
    giving(move |call| {
        let renorm = renorm.as_ref().filter(|_| call.is_training && !norm.is_frozen());
        layout.around(call.floats()?, |x| match renorm {
            Some(renorm) => renorm.train(x, call.mask()),
            None => Ok(norm
                .forward_masked(
                    x,
                    call.mask().filter(|_| !norm.is_unbiased),
                    mode(call.is_training),
                )
                .0),
        })
    })
}

/// Batch renormalisation, which corrects a batch's statistics towards running ones.
struct Renorm {
    affine: [Option<Variable>; 2],
    moving: [Variable; 2],
    moving_deviation: Variable,
    /// The mean and the deviation that a batch's are corrected to.
    reference: [Variable; 2],
    clipping: Options,
    /// Those of the moving statistics and of the reference.
    momenta: [f64; 2],
    epsilon: f64,
}

impl Renorm {
    fn train(&self, x: Tensor, mask: Option<Tensor>) -> Result<Tensor> {
        ensure!(mask.is_none(), Unsupported, "renormalisation takes no mask");
        let x = widen(x);
        let [mean, variance] = nn::moments(&x, (0..x.rank()? - 1).collect::<Vec<_>>());
        let deviation = sqrt(variance + self.epsilon);
        let unit = maximum(&self.reference[1], self.epsilon.sqrt());
        let limit = |name, default| self.clipping.or(name, default);
        let (most, shift) = (limit("rmax", f64::INFINITY)?, limit("dmax", f64::INFINITY)?);
        let ratio = clip_by_value(&deviation / &unit, limit("rmin", 0.0)?, most);
        let offset = clip_by_value((&mean - &self.reference[0]) / unit, -shift, shift);
        let y = (x - &mean) / &deviation * stop_gradient(ratio) + stop_gradient(offset);

        let [moving, reference] = self.momenta.map(|momentum| 1.0 - momentum);
        self.reference[0].move_towards(&mean, reference)?;
        self.reference[1].move_towards(&deviation, reference)?;
        self.moving[0].move_towards(&mean, moving)?;
        self.moving_deviation.move_towards(&deviation, moving)?;
        self.moving[1].assign(nn::relu(square(&self.moving_deviation) - self.epsilon))?;
        let y = self.affine[0].iter().fold(y, |y, gamma| y * widen(gamma.value()));
        Ok(self.affine[1].iter().fold(y, |y, beta| y + widen(beta.value())))
    }
}

fn layer(builder: &mut Builder) -> Result<Apply> {
    let (over, epsilon) = (Over::of(builder)?, builder.options.or("epsilon", 1e-3)?);
    let is_rms = builder.options.flag("rms_scaling")?;
    let [gamma, beta] = match is_rms {
        true => [Some(builder.weight("gamma", &over.sizes)?), None],
        false => over.gamma_and_beta(builder)?,
    };
    giving(move |call| {
        let x = widen(call.floats()?);
        if let (Some(gamma), Some(beta), true) = (&gamma, &beta, over.axes[..] == [over.rank - 1]) {
            return Ok(nn::layer_norm(cast_if_needed(x, call.dtype), gamma, beta, epsilon));
        }
        let [mean, variance] = nn::moments(&x, keep_dims(over.axes.clone()));
        let centred = if is_rms { x } else { x - mean };
        Ok(over.scaled(centred * rsqrt(variance + epsilon), gamma.as_ref(), beta.as_ref()))
    })
}

fn group(builder: &mut Builder) -> Result<Apply> {
    let (over, epsilon) = (Over::of(builder)?, builder.options.or("epsilon", 1e-3)?);
    let (layout, channels) = (over.layout()?, over.sizes[0]);
    let groups = usize::try_from(builder.options.or("groups", 32i64)?).unwrap_or(channels);
    let divides = groups > 0 && channels.is_multiple_of(groups) && over.rank > 1;
    ensure!(divides, InvalidArgument, "{channels} channels do not make {groups} equal groups");
    let [gamma, beta] = over.gamma_and_beta(builder)?;
    giving(move |call| {
        let standard = layout.around(widen(call.floats()?), |x| {
            let shape = sizes_of(&x, over.rank)?;
            let cells = product(&shape[1..over.rank - 1]);
            let grouped = reshape(&x, [x.dim(0), cells, groups.into(), (channels / groups).into()]);
            let [mean, variance] = nn::moments(&grouped, keep_dims([1, 3]));
            Ok(reshape((grouped - mean) * rsqrt(variance + epsilon), shape))
        })?;
        Ok(Flow::from(over.scaled(standard, gamma.as_ref(), beta.as_ref())))
    })
}
