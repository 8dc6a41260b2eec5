subroutine on_root(a, n)
  integer :: n, i
  real :: a(n)
  do i = 2, n
    a(i) = sqrt(a(i - 1) + 1)
  end do
end subroutine

subroutine given(rank, a, n)
  integer :: rank, n
  real :: a(n)
  if (rank == 0) call on_root(a, n)
end subroutine

program inspected
  use mpi
  integer :: rank, step, error
  real, save :: a(500000) = 0
  call mpi_init(error)
  call mpi_comm_rank(mpi_comm_world, rank, error)
  do step = 1, 20
    call given(rank, a, size(a))
    call mpi_allreduce(mpi_in_place, a, 1, mpi_real, mpi_sum, mpi_comm_world, error)
  end do
  call mpi_finalize(error)
end program
