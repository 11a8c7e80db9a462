//! What can be asked of a matrix. The module `linalg` answers, if its feature is on.

/// What to do with a matrix. All matrices are row-major.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Task {
    /// Gives the lower triangular `l` with `l lᴴ = a`, reading only the lower triangle.
    Cholesky,
    /// Takes `b` too, and gives the `x` with `a x = b`.
    Solve,
    /// The same, reading only one triangle of `a`.
    SolveTriangular {
        /// Which one.
        is_lower: bool,
    },
    /// Gives the sign of the determinant, and the logarithm of its absolute value.
    LogDeterminant,
    /// Gives the determinant.
    Determinant,
    /// Gives the derivative of the determinant in each element, also of a singular matrix.
    Cofactors,
    /// Gives the orthonormal `q` and the upper triangular `r`, whose diagonal is real.
    Qr {
        /// Whether `q` is square.
        is_full: bool,
    },
    /// Gives the singular values from the largest, `u` and `v`, with `a = u diag(s) vᴴ`.
    Svd {
        /// Whether `u` and `v` are square.
        is_full: bool,
    },
    /// Gives the singular values alone.
    SingularValues,
    /// Gives the eigenvalues from the smallest and the eigenvectors as columns, reading only the
    /// lower triangle of a Hermitian matrix.
    Eigen,
    /// Gives the eigenvalues of any complex matrix, from the smallest in magnitude, and its
    /// eigenvectors as columns.
    GeneralEigen,
    /// Gives `l` and `u` in one matrix, and which row of `a` each of their rows is.
    Lu,
}
