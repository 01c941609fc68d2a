//! Sparse matrices on the host, and the documented orders of summation written out plainly.

use ulpine::{Device, Result, Sparse};

use crate::support::{Random, Real};

/// The most terms in one chain of additions.
const SEGMENT: usize = 128;

/// `a·b + c`, rounded once to `T`, which is `f32` or `f64`.
pub fn fma<T: Real>(a: T, b: T, c: T) -> T {
    let [a, b, c] = [a, b, c].map(T::widened);
    T::nearest(if size_of::<T>() == 8 { a.mul_add(b, c) } else { (a as f32).mul_add(b as f32, c as f32).into() })
}

/// The sum of the products of `terms`, in the order that every device follows under `invariant`.
pub fn ordered_sum<T: Real>(terms: &[(T, T)]) -> T {
    let chain = |terms: &[(T, T)]| terms.iter().fold(T::default(), |sum, (a, b)| fma(*a, *b, sum));
    if terms.len() <= SEGMENT {
        return chain(terms);
    }
    ordered_sum(&Vec::from_iter(terms.chunks(SEGMENT).map(|segment| (T::nearest(1.0), chain(segment)))))
}

/// A dot product in SDDMM's order.
pub fn ordered_dot<T: Real>(terms: impl Iterator<Item = (T, T)>) -> T {
    let mut chains = vec![T::default(); 8];
    for (k, (a, b)) in terms.enumerate() {
        let chain = &mut chains[k * size_of::<T>() / 16 % 8];
        *chain = fma(a, b, *chain);
    }
    while chains.len() > 1 {
        chains = chains.chunks(2).map(|pair| fma(T::nearest(1.0), pair[0], pair[1])).collect();
    }
    chains[0]
}

/// `fma(alpha, sum, beta·old)`.
pub fn scaled<T: Real>([alpha, beta]: [f64; 2], sum: T, old: T) -> T {
    let minus_zero = T::nearest(-0.0);
    fma(T::nearest(alpha), sum, if beta == 0.0 { minus_zero } else { fma(T::nearest(beta), old, minus_zero) })
}

/// How a matrix is handed over.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    Csr,
    Csc,
    Coo,
}

/// Entries as (row, column, value), sorted by row.
#[derive(Clone)]
pub struct Model<T> {
    pub shape: [usize; 2],
    pub entries: Vec<(usize, usize, T)>,
}

impl<T: Real> Model<T> {
    /// Rows of these lengths, whose columns are random, unsorted and sometimes repeated.
    pub fn with_lengths(lengths: &[usize], columns: usize) -> Self {
        let mut random = Random::new(1);
        let rows = lengths.iter().enumerate().flat_map(|(row, len)| std::iter::repeat_n(row, *len));
        let entries = rows.map(|row| (row, random.below(columns), T::nearest(random.normal()))).collect();
        Model { shape: [lengths.len(), columns], entries }
    }

    /// With each row sorted by column, as the library has it when it compresses the rows itself.
    pub fn sorted(mut self) -> Self {
        self.entries.sort_by_key(|(row, column, _)| (*row, *column));
        self
    }

    /// The transpose, sorted.
    pub fn transposed(&self) -> Self {
        let entries = self.entries.iter().map(|(row, column, value)| (*column, *row, *value)).collect();
        Model { shape: [self.shape[1], self.shape[0]], entries }.sorted()
    }

    /// The entries in the order in which `format` gives them. Repeats keep their order.
    pub fn given(&self, format: Format) -> Vec<(usize, usize, T)> {
        let mut entries = self.entries.clone();
        match format {
            Format::Csr => {}
            Format::Csc => entries.sort_by_key(|(_, column, _)| *column),
            Format::Coo => entries.sort_by_key(|(row, column, _)| Random::new((row << 32 | column) as u64).bits()),
        }
        entries
    }

    /// The matrix on `device`, with one index array of 64 bits and one of 32.
    pub fn upload(&self, device: &Device, format: Format) -> Result<Sparse<T>> {
        let entries = self.given(format);
        let values = device.upload(&Vec::from_iter(entries.iter().map(|entry| entry.2))[..])?;
        let axis = usize::from(matches!(format, Format::Csc));
        let indices = |axis: usize| entries.iter().map(move |entry| [entry.0, entry.1][axis]);
        let (major, minor) = (Vec::from_iter(indices(axis)), Vec::from_iter(indices(1 - axis).map(|i| i as i32)));
        let first: Vec<_> = match format {
            Format::Coo => major.iter().map(|index| *index as i64).collect(),
            _ => (0..=self.shape[axis]).map(|index| major.partition_point(|other| *other < index) as i64).collect(),
        };
        let (first, minor) = (device.upload(&first[..])?, device.upload(&minor[..])?);
        match format {
            Format::Csr => Sparse::from_csr(self.shape, &first, &minor, &values),
            Format::Csc => Sparse::from_csc(self.shape, &first, &minor, &values),
            Format::Coo => Sparse::from_coo(self.shape, &first, &minor, &values),
        }
    }

    /// `reduce` of each output's pairs of factors, in the product with the row-major `x`.
    pub fn product<R>(&self, x: &[T], width: usize, reduce: impl Fn(&[(T, T)]) -> R) -> Vec<R> {
        let start = |row: usize| self.entries.partition_point(|entry| entry.0 < row);
        let (mut results, mut terms) = (Vec::new(), Vec::new());
        for entries in (0..self.shape[0]).map(|row| &self.entries[start(row)..start(row + 1)]) {
            for column in 0..width {
                terms.clear();
                terms.extend(entries.iter().map(|(_, k, value)| (*value, x[k * width + column])));
                results.push(reduce(&terms));
            }
        }
        results
    }
}
