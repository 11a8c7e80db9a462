//! Clipping and schedules against Keras.

use tf::optimizers::schedules::*;
use tf::optimizers::{Optimizer, Sgd};

use crate::answers::{assert_stored, check};
use crate::prelude::*;

#[test]
fn clipping_matches_tensorflow() -> Result<()> {
    check("clip_by_norm", &(), |(), x| Ok(vec![tf::clip_by_norm(&x[0], 1, 1)]))?;
    for (case, limit) in [("clip_by_global_norm", 1), ("within_global_norm", 9)] {
        check(case, &(), |(), x| {
            let (clipped, norm) = tf::clip_by_global_norm(x, limit);
            Ok([clipped, vec![norm]].concat())
        })?;
    }
    Ok(())
}

fn check_schedule(case: &str, schedule: impl Schedule + Clone) -> Result<()> {
    for is_traced in [false, true] {
        let weight = [v(0)];
        let sgd = Sgd::new(&weight, 9.0)?.schedule(schedule.clone());
        let step = |slope: Tensor| sgd.apply(&[slope]).map(|()| weight[0].value());
        let traced = tf::function(step);
        let path = (0..12).map(|_| if is_traced { traced.call(c(-1)) } else { step(c(-1)) });
        assert_stored(case, "y", &[tf::stack(path.collect::<Result<Vec<_>>>()?, 0)])?;
        assert_eq!(traced.trace_count(), usize::from(is_traced));
    }
    Ok(())
}

#[test]
fn schedules_match_keras_eagerly_and_in_one_trace() -> Result<()> {
    check_schedule("exponential", ExponentialDecay::new(0.5, 4, 0.3))?;
    check_schedule("staircase", ExponentialDecay::new(0.5, 4, 0.3).staircase(true))?;
    check_schedule("cosine", CosineDecay::new(0.5, 8).alpha(0.1))?;
    check_schedule("warm_up", WarmUp::new(3, CosineDecay::new(0.5, 6)))?;
    check_schedule("inverse_time", InverseTimeDecay::new(0.5, 4, 0.7))?;
    check_schedule("inverse_staircase", InverseTimeDecay::new(0.5, 4, 0.7).staircase(true))?;
    check_schedule("polynomial", PolynomialDecay::new(0.5, 8, 0.1))?;
    check_schedule("polynomial_cycle", PolynomialDecay::new(0.5, 5, 0.1).power(2.0).cycle(true))?;
    check_schedule("restarts", CosineDecayRestarts::new(0.5, 3))?;
    let even = CosineDecayRestarts::new(0.5, 4).t_mul(1.0).m_mul(0.5).alpha(0.1);
    check_schedule("even_restarts", even)?;
    check_schedule("piecewise", PiecewiseConstantDecay::new(0.5, [(2, 0.2), (7, 0.05)]))
}
