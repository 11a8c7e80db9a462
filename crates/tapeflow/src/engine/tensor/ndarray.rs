//! Conversions from and to the `ndarray` crate's arrays.

use ndarray::{Array, ArrayBase, Data, Dimension};

use crate::engine::error::error;
use crate::{Element, Result, Tensor};

impl Tensor {
    /// The tensor with the shape and elements of `array`, whatever its order in memory.
    #[track_caller]
    pub fn from_ndarray<S: Data<Elem: Element>, D: Dimension>(
        array: &ArrayBase<S, D>,
    ) -> Result<Self> {
        match array.as_slice() {
            Some(values) => Self::from_slice(values, array.shape()),
            None => Self::from_vec(array.iter().cloned().collect(), array.shape()),
        }
    }

    /// The array with this tensor's shape and elements.
    ///
    /// ```
    /// # use tapeflow as tf;
    /// use ndarray::{Array2, array};
    ///
    /// let x = tf::Tensor::from_ndarray(&array![[1, 2], [3, 4]].t())?;
    /// let doubled: Array2<i32> = (&x * 2).to_ndarray()?;
    ///
    /// assert_eq!(doubled, array![[2, 6], [4, 8]]);
    /// assert!(x.to_ndarray::<i32, ndarray::Ix3>().is_err());
    /// # Ok::<(), tf::Error>(())
    /// ```
    #[track_caller]
    pub fn to_ndarray<T: Element, D: Dimension>(&self) -> Result<Array<T, D>> {
        let (dims, values) = (self.dims()?, self.to_vec()?);
        match Array::from_shape_vec(dims, values).and_then(Array::into_dimensionality) {
            Ok(array) => Ok(array),
            Err(_) => {
                Err(error!(Shape, "shape {dims:?} does not have the array type's rank")
                    .here("Read"))
            }
        }
    }
}
