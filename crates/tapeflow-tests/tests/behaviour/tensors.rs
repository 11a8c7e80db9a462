//! Making, reading and printing tensors.

use tapeflow::{Complex, Element, bf16, f16};

use crate::prelude::*;

/// Moves values around with ops that work on every dtype.
fn survives_movement<T: Element + PartialEq + std::fmt::Debug>([a, b, zero]: [T; 3]) -> Result<()> {
    let x = Tensor::from_vec(vec![a.clone(), b.clone()], [2])?;
    let other = Tensor::from_slice(std::slice::from_ref(&b), [1])?;
    assert_eq!(x.dtype(), T::DTYPE);
    assert_eq!(tf::equal(&x, &other).to_vec::<bool>()?, [false, true]);

    let square = tf::reshape(tf::pad(tf::concat([&other, &x], 0), [[0, 1]]), [2, 2]);
    let moved = tf::select(
        [true, false],
        tf::transpose(tf::reverse(square, 1), [1, 0]),
        tf::gather(&x, [0], 0),
    );
    assert_eq!(moved.to_vec::<T>()?, [a.clone(), a.clone(), b.clone(), a.clone()]);

    let variable = Variable::new(tf::zeros([3], T::DTYPE))?;
    variable.scatter_update([2], &other)?;
    variable.assign_slice(s![0], x.slice(s![0]))?;
    assert_eq!(variable.value().to_vec::<T>()?, [a, zero, b]);
    Ok(())
}

#[test]
fn every_dtype_is_stored_moved_and_compared() -> Result<()> {
    macro_rules! integers {
        ($($type:ty)*) => { $(survives_movement([<$type>::MAX, 7, 0])?;)* };
    }
    integers!(i8 i16 i32 i64 u8 u16 u32 u64);
    survives_movement([true, false, false])?;
    survives_movement([1.5, -2.0, 0.0].map(f16::from_f32))?;
    survives_movement([1.5, -2.0, 0.0].map(bf16::from_f32))?;
    survives_movement([1.5f32, -2.0, 0.0])?;
    survives_movement([1.5f64, -2.0, 0.0])?;
    survives_movement([1.5f32, -2.0, 0.0].map(|x| Complex::new(x, -x)))?;
    survives_movement([1.5f64, -2.0, 0.0].map(|x| Complex::new(x, -x)))?;
    survives_movement(["naïve", "b", ""].map(String::from))?;
    survives_movement([&b"\xff"[..], b"\0", b""].map(Box::<[u8]>::from))
}

#[test]
fn a_vector_becomes_a_tensor_and_is_borrowed_without_a_copy() -> Result<()> {
    fn check<T: Element + tf::Literal + PartialEq + std::fmt::Debug>(pair: [T; 2]) -> Result<()> {
        let expected: Vec<T> = pair.iter().cycle().take(60).cloned().collect();
        let (for_shape, for_constant) = (expected.clone(), expected.clone());
        let addresses = [for_shape.as_ptr(), for_constant.as_ptr()];
        let tensors = [Tensor::from_vec(for_shape, [6, 10])?, tf::constant(for_constant)];
        for (x, address) in tensors.iter().zip(addresses) {
            assert_eq!((x.as_slice::<T>()?, x.as_slice::<T>()?.as_ptr()), (&expected[..], address));
            let swapped = tf::reverse(tf::reshape(x, [30, 2]), 1);
            assert_eq!(swapped.as_slice::<T>()?[..59], expected[1..]);
        }
        Ok(())
    }
    check([true, false])?;
    check([1u8, 2])?;
    check([1.5, -2.0].map(f16::from_f32))?;
    check([1.5f32, -2.0])?;
    check([i64::MIN, 7])?;
    check([1.5f32, -2.0].map(|x| Complex::new(x, -x)))?;
    check([1.5f64, -2.0].map(|x| Complex::new(x, -x)))?;
    assert!(Tensor::from_vec(Vec::<f64>::new(), [0, 3])?.as_slice::<f64>()?.is_empty());
    assert_eq!(tf::constant(vec![7u8]).as_slice::<u8>()?, [7]);
    Ok(())
}

#[test]
fn ops_compute_on_a_vectors_memory_and_in_place() -> Result<()> {
    let values: Vec<f32> = (0..64 * 64).map(|i| (i % 13) as f32).collect();
    let copied = Tensor::from_slice(&values, [64, 64])?;
    let adopted = Tensor::from_vec(values, [64, 64])?;
    let product = |x: &Tensor| tf::matmul(x, x).to_vec::<f32>();
    // From its second use on, the right operand keeps a packed copy, which a write must discard.
    for _ in 0..3 {
        assert_eq!(product(&adopted)?, product(&copied)?);
    }
    let variable = Variable::new(&adopted)?;
    let (adopted, copied) = (adopted + 1.0, copied + 1.0);
    variable.assign_add(tf::ones_like(&copied))?;
    assert_eq!(product(&adopted)?, product(&copied)?);
    assert_eq!(variable.value().as_slice::<f32>()?, copied.as_slice::<f32>()?);
    assert_eq!(variable.value().as_slice::<f32>()?.as_ptr().addr() % 64, 0);

    let values = vec![1i32; 100];
    let address = values.as_ptr();
    let negated = -tf::constant(values);
    assert_eq!(negated.as_slice::<i32>()?, [-1; 100]);
    assert_eq!(negated.as_slice::<i32>()?.as_ptr(), address);
    Ok(())
}

#[test]
fn borrowing_says_why_it_cannot() {
    let x = tf::constant([1.0f32, 2.0]);
    assert_fails(x.as_slice::<f64>(), ErrorKind::DType, "holds f32, not f64");
    assert_fails(tf::constant(["a"]).as_slice::<String>(), ErrorKind::DType, "`to_vec` copies");
    assert_fails(tf::reshape(&x, [3]).as_slice::<f32>(), ErrorKind::Shape, "Reshape");
    let traced = tf::function(|x: Tensor| {
        assert_fails(x.as_slice::<f32>(), ErrorKind::InvalidArgument, "symbolic");
        Ok(x)
    });
    traced.call(x).unwrap();
}

#[test]
fn a_literal_takes_the_dtype_beside_it_if_nothing_is_lost() -> Result<()> {
    let bytes = tf::constant([200u8]);
    assert_eq!((&bytes + 100).to_vec::<u8>()?, [44]);
    assert_eq!((0.5 * tf::cast([3], DType::F16)).to_vec::<f16>()?, [f16::from_f32(1.5)]);
    assert_eq!(tf::equal(["a", "b"], "b").to_vec::<bool>()?, [false, true]);
    assert_fails((&bytes + 256).check(), ErrorKind::OutOfRange, "256 does not fit in u8");
    assert_fails(
        (-1 + tf::constant(1u64)).check(),
        ErrorKind::OutOfRange,
        "-1 does not fit in u64",
    );
    assert_fails((&bytes * 2.0).check(), ErrorKind::DType, "f64 cannot stand for u8");
    assert_fails((c(1) + Complex::new(0.0, 1.0)).check(), ErrorKind::DType, "complex128");
    Ok(())
}

#[test]
fn nested_host_values_keep_their_shape() -> Result<()> {
    assert_is(vec![[1, 2], [3, 4]], [&[1, 2][..], &[3, 4]]);
    assert_eq!(tf::constant(Vec::<[[f32; 3]; 2]>::new()).dims()?, [0, 2, 3]);
    assert_fails(
        tf::constant(vec![vec![1, 2, 3], vec![4]]).check(),
        ErrorKind::Shape,
        "differ in length",
    );
    assert_fails(Tensor::from_vec(vec![1, 2, 3], [2, 2]), ErrorKind::Shape, "3 values");
    Ok(())
}

#[test]
fn reading_as_the_wrong_thing_is_an_error() {
    assert_fails(c(1).to_vec::<f64>(), ErrorKind::DType, "holds f32, not f64");
    assert_fails(c([1, 2]).scalar::<f32>(), ErrorKind::Shape, "[2]");
    assert_fails(
        tf::constant(Box::<[u8]>::from(*b"\xff")).scalar::<String>(),
        ErrorKind::DType,
        "UTF-8",
    );
}

#[test]
fn tensors_print_as_numpy_prints_them() {
    let count = |len, shape: &[i32]| tf::reshape(tf::range(0, len, 1), shape);
    for (tensor, expected) in [
        (c([[1.5, -2.0], [100.0, 0.125]]), "[[  1.5    -2.   ]\n [100.      0.125]]"),
        (c([1e-5, 1.0, f64::NAN]), "[1.e-05 1.e+00    nan]"),
        (c([0.1, f64::INFINITY]), "[0.1 inf]"),
        (c(3), "3.0"),
        (tf::cast([0.1, 3.0], DType::F16), "[0.1 3. ]"),
        (tf::constant([1.0 / 3.0, 2.0]), "[0.33333333 2.        ]"),
        (tf::complex(c([1.0, -0.5]), [2.0, -1.25]), "[ 1. +2.j   -0.5-1.25j]"),
        (count(0, &[0, 3]), "[]"),
        (count(8, &[2, 2, 2]), "[[[0 1]\n  [2 3]]\n\n [[4 5]\n  [6 7]]]"),
        (
            count(2000, &[2, -1]),
            "[[   0    1    2 ...  997  998  999]\n [1000 1001 1002 ... 1997 1998 1999]]",
        ),
        (
            count(1400, &[-1, 2]),
            "[[   0    1]\n [   2    3]\n [   4    5]\n ...\n [1394 1395]\n [1396 1397]\n [1398 1399]]",
        ),
        (
            count(14, &[14]) * 1000,
            "[    0  1000  2000  3000  4000  5000  6000  7000  8000  9000 10000 11000\n 12000 13000]",
        ),
    ] {
        assert_eq!(tensor.to_string(), expected);
    }
}

#[test]
fn strings_booleans_and_failures_print_plainly() {
    assert_eq!(tf::constant(["a\"\n", "é"]).to_string(), r#"["a\"\n" "é"]"#);
    assert_eq!(
        format!("{:?}", tf::constant([true, false])),
        "Tensor([ true false], shape=[2], dtype=bool)"
    );
    assert!(tf::matmul(c(1), c(1)).to_string().starts_with("<error: MatMul"));
}
