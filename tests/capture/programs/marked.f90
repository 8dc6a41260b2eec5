program marked
  implicit none
  character(len=20) :: name = "solve"
  integer :: total
  total = 0
  call simspt_begin(name)
  !$omp parallel num_threads(2)
  !$omp critical (adding)
  total = total + 1
  call simspt_point("added")
  !$omp end critical (adding)
  !$omp end parallel
  call simspt_end("solve")
  print '(i0)', total
end program
