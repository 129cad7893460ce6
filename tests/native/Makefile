# make -C tests/native SANITIZE=address,undefined OUT=/some/folder

ROOT := ../..
SOURCES := $(wildcard *.cpp $(foreach part,kernels links collectives engine,$(ROOT)/csrc/$(part)/*.cpp))
OBJECTS := $(addprefix $(OUT)/,$(notdir $(SOURCES:.cpp=.o)))
FLAGS := -std=c++17 -O1 -g1 -pthread -ffp-contract=off -I$(ROOT)/csrc -MMD
ifdef SANITIZE
FLAGS += -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
else
FLAGS += -O3
endif
ifeq ($(RINGREDUCE_WERROR),1)
FLAGS += -Wall -Wextra -Werror
endif
vpath %.cpp $(sort $(dir $(SOURCES)))

$(OUT)/native_tests: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -ldl -o $@

$(OUT)/%.o: %.cpp Makefile
	@mkdir -p $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@

-include $(OBJECTS:.o=.d)
